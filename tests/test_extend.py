from jaxops import extend


def test_it_stays_small():
    assert len(extend.__all__) <= 50


def test_it_exports_only_what_it_lists():
    assert sorted(name for name in vars(extend) if not name.startswith("_")) == sorted(extend.__all__)
