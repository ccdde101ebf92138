"""What is the smallest attention rank that solves my task?

`__init__.pyi` lists the public names. They load on first use, since torch and Lightning take
seconds to import and `minrank --help` needs neither.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
