// XLA gets its large buffers fresh from the system for each run, and huge pages make them far cheaper to touch.
#pragma once

#include <cstdint>

// Asks for the huge pages that lie wholly inside a buffer of ours, if the system has yet to supply its memory.
void ask_for_huge_pages(const char* start, int64_t bytes);
