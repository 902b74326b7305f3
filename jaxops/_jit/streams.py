"""The calls of a function that differ only in their varying sizes, and the programs that serve them."""

import dataclasses
import threading
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax

from jaxops._core.buckets import Fit
from jaxops._core.host import is_split
from jaxops._core.operation import replaced
from jaxops._core.padded import Padded
from jaxops._core.padding import Plain, raw, replace
from jaxops._core.regret import Regret
from jaxops._jit.capacities import Capacities
from jaxops._jit.compiling import Runner, described, donated, heading, may_use_kernels, runner_for
from jaxops._jit.in_axes import Place
from jaxops._jit.jitted import tracing_context
from jaxops._jit.padding.interpreter import CannotPad
from jaxops._jit.plans import Plan
from jaxops._jit.tracing import Invocation, Sizes, Tracer
from jaxops._jit.variation import Outline

MOST_PROGRAMS = 64
_MOST_BYTES, _BYTES_OF_A_ROUTE = 2**27, 2**12  # for what is remembered of each size, so as not to trace it again


@dataclasses.dataclass(eq=False)
class Exact:
    """The program for one set of sizes. It takes the arguments as they are, and gives the nested results."""

    sizes: Sizes
    reason: str
    traced: jax.stages.Traced
    has_operators: bool
    runner: Runner | None = None
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    def __call__(self, arguments: Sequence[Any]) -> Any:
        with self.lock:
            self.runner = self.runner or runner_for(self.traced, arguments, has_operators=self.has_operators)
        return self.runner(arguments)


@dataclasses.dataclass
class Route:
    """How the calls with one set of sizes are served. `losses` is None where no better program is to be had."""

    outline: Outline
    program: Plan | Exact
    operands: Sequence[Plain] = ()
    losses: Regret.Losses | None = None


@dataclasses.dataclass
class _Use:
    calls: int = 0
    last: int = 0


class Stream:
    """A call gets the cheapest program that has room for it, and compiles only if there is none."""

    def __init__(self, sizes: Sizes, *, symbolic: bool, shows_padding: bool, is_batched: bool = False) -> None:
        self.varying_results: set[Place] | None = None
        self._tracer = Tracer(symbolic=symbolic)
        self._capacities = Capacities(self._tracer, sizes)
        self._shows_padding, self._is_batched = shows_padding, is_batched
        self._outlines: dict[Sizes, Outline] = {}
        self._routes: dict[Sizes, Route] = {}
        self._programs: dict[Plan | Exact, _Use] = {}
        self._regret: Regret | None = None
        self._signature: tuple[str, list[int]] | None = None  # the function's name, and the donated arguments
        self._calls = self._bytes = self._arguments = 0
        self._lock = threading.RLock()

    def outline(self, call: Invocation, sizes: Sizes) -> Outline:
        with self._lock:
            if (outline := self._outlines.get(sizes)) is None or outline.variation.is_stale:
                outline = self._tracer.outline(call, sizes)
                self._capacities.note(sizes)
                is_new = all(each.variation is not outline.variation for each in reversed(self._outlines.values()))
                own = sum(each.nbytes for each in (outline.numbers, *outline.constants.values()))
                self._remember(own + (outline.variation.size if is_new else 0))
                self._outlines[sizes] = outline
            return outline

    def route(self, call: Invocation, sizes: Sizes) -> Route:
        """It counts the call."""
        if (route := self._routes.get(sizes)) is None:
            with self._lock:
                route = self._routes.get(sizes) or self._new_route(call, sizes)
        self._calls += 1
        if route.losses is not None and self._regret and (fit := self._regret.add(route.losses, self._calls)):
            with self._lock:
                self._regret.settle(route.losses, fit)
                if len(self._programs) < MOST_PROGRAMS and not (self._is_batched and fit is Fit.EXACT):
                    self._compile(call, sizes, route.outline, fit)
                    route = self._new_route(call, sizes)
        if (use := self._programs.get(route.program)) is not None:
            use.calls, use.last = use.calls + 1, self._calls
        return route

    def _remember(self, size: int) -> None:
        """Make room for so many bytes."""
        if self._bytes + size > _MOST_BYTES:
            self._outlines, self._routes, self._bytes = {}, {}, 0
        self._bytes += size + _BYTES_OF_A_ROUTE

    def _new_route(self, call: Invocation, sizes: Sizes) -> Route:
        outline = self.outline(call, sizes)
        if (route := self._cheapest(sizes, outline)) is None or self._is_too_wasteful(route):
            self._compile(call, sizes, outline, self._capacities.fit if route is None else Fit.SMALLER)
            route = self._cheapest(sizes, outline)
            assert route is not None
        self._remember(sum(each.nbytes for each in route.operands))
        if not self._is_batched:  # a large array on the device would count as a weight
            route.operands = replaced(
                route.operands, jax.device_put({at: x for at, x in enumerate(route.operands) if not x.ndim})
            )
        self._routes[sizes] = route
        return route

    def _cheapest(self, sizes: Sizes, outline: Outline) -> Route | None:
        for program in sorted(self._programs, key=lambda each: each.work if isinstance(each, Plan) else -1):
            if isinstance(program, Exact) and program.sizes == sizes:
                return Route(outline, program)
            if isinstance(program, Plan) and (operands := program.operands(outline)) is not None:
                assert self._regret is not None
                losses = self._regret.losses(program, program.work, program.extents(outline), self._calls)
                return Route(outline, program, operands, losses)
        return None

    def _is_too_wasteful(self, route: Route) -> bool:
        if not (isinstance(plan := route.program, Plan) and self._regret and route.losses and route.losses.smaller):
            return False
        return self._regret.is_too_wasteful(plan.work, plan.extents(route.outline))

    def _compile(self, call: Invocation, sizes: Sizes, outline: Outline, fit: Fit) -> None:
        template = outline.variation.template
        program: Plan | Exact | None = None
        if self._regret is None:
            self._regret = Regret(len(template.instructions), heavy=template.is_heavy, skips_padding=False, waits=True)
            traced = call.any_trace(sizes)
            self._signature, self._arguments = (traced.fun_name, donated(traced)), len(call.leaves)
        if fit is Fit.EXACT:
            reason = "this shape keeps coming"
        elif max(sizes, default=0) <= 1 and not self._is_batched:
            reason = "sizes 0 and 1 broadcast and squeeze unlike the others"
        else:
            try:
                program = self._plan(call, sizes, outline, fit)
            except CannotPad as error:
                reason = str(error)
                if self._cheapest(sizes, outline) is not None:
                    return
        program = program or Exact(sizes, reason, call.traced(sizes), template.has_operators)
        kept = sorted(self._programs, key=lambda each: self._programs[each].last)[1 - MOST_PROGRAMS :]
        self._programs = {each: use for each, use in self._programs.items() if each in kept}
        self._programs[program] = _Use(last=self._calls + 1)
        self._routes = {}

    def _plan(self, call: Invocation, sizes: Sizes, outline: Outline, fit: Fit) -> Plan:
        variation = outline.variation
        if len(variation.refusals) > 1:  # one may have been down to its sizes
            raise CannotPad(variation.refusals[-1])
        capacities = self._capacities.find(call, sizes, outline, fit)
        assert self._signature is not None
        try:
            plan = Plan(
                outline,
                capacities,
                call.types(sizes),
                name=self._signature[0],
                donated=self._signature[1],
                skips_padding=may_use_kernels(map(raw, call.leaves)) and not self._is_batched,
                shows_padding=self._shows_padding,
                is_batched=self._is_batched,
            )
        except CannotPad as error:
            variation.refusals.append(str(error))
            raise
        if plan.operands(outline) is None:
            raise CannotPad("a number that follows from the sizes does not fit in 32 bits")
        return plan

    def explain(self) -> Iterator[str]:
        if self._tracer.doubt is not None:
            yield f"each size is traced, since symbolic ones raise {self._tracer.doubt}"
        for program, use in list(self._programs.items()):
            calls = f"{use.calls} call{'s' * (use.calls != 1)}"
            if isinstance(program, Exact):
                yield f"exact for {', '.join(map(str, program.sizes))}, {calls}: {program.reason}"
                runners: Sequence[Runner | None] = [program.runner]
            else:
                shapes = ", ".join(str(list(shape)) for shape in program.padded_arguments.values())
                counts = ", ".join(str(each) for each in program.runners if each)
                yield f"padded to {shapes or 'nothing'}{f' in batches of {counts}' * bool(counts)}, {calls}"
                runners = list(program.runners.values())[-1:]
            yield from (f"  {line}" for each in runners for line in described(each, self._arguments))


class Streams:
    """Those of one function, by the structure and the types of its arguments."""

    def __init__(self, **options: bool) -> None:
        self._options = options
        self._streams: weakref.WeakKeyDictionary[object, dict[Hashable, tuple[Stream, str]]] = (
            weakref.WeakKeyDictionary()
        )
        self._last: tuple[object, Hashable, Stream | None] = None, None, None

    def get(self, structure: Hashable, call: Invocation, sizes: Sizes) -> Stream | None:
        """None if an argument is no array or cannot be padded on the host, or if JAX would look for NaN in padding."""
        if jax.config.jax_debug_nans or jax.config.jax_debug_infs:  # type: ignore[attr-defined]
            return None
        try:
            types: list[Any] = [getattr(x, "aval", None) or jax.typeof(raw(x)) for x in call.leaves]
        except TypeError:
            return None
        shapes: dict[int, Sequence[object]] = {at: x.shape for at, x in enumerate(call.leaves) if type(x) is Padded}
        for at, axis in call.places:
            if isinstance(x := raw(call.leaves[at]), jax.Array) and is_split(x, [axis]):
                return None
            shapes[at] = replace(shapes.get(at, types[at].shape), axis, "?")
        keys = replaced(
            types, {at: (types[at].dtype, types[at].weak_type, types[at].sharding, x) for at, x in shapes.items()}
        )
        context, key, (last_context, last_key, stream) = tracing_context(), (structure, *keys), self._last
        if stream is None or context is not last_context or key != last_key:  # comparing is quicker than hashing
            streams = self._streams.setdefault(context, {})
            if key not in streams:
                shown = {at: f"{types[at].dtype}[{','.join(map(str, shape))}]" for at, shape in shapes.items()}
                title = heading([shown.get(at) or each.str_short() for at, each in enumerate(types)])
                streams.setdefault(key, (Stream(sizes, **self._options), title))
            self._last = context, key, (stream := streams[key][0])
        return stream

    def explain(self) -> Iterator[str]:
        for stream, title in [each for streams in list(self._streams.values()) for each in list(streams.values())]:
            yield title
            yield from (f"  {line}" for line in stream.explain())

    def clear(self) -> None:
        self._streams.clear()
        self._last = None, None, None
