"""Loaded by the tests and by every Python process that they start, to spend less on garbage.

vLLM and DeepSpeed sweep the whole heap about ten times in a start and a stop, to measure memory.
With their modules loaded, that is a third of a tiny run. Automatic collection goes on.
"""

import gc

_collect = gc.collect
gc.collect = lambda generation=2: _collect(min(generation, 1))
gc.collect.__wrapped__ = _collect
gc.set_threshold(50_000, 10, 10)
