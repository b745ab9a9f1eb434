"""How far to trust a language model's answer."""

from pkgutil import extend_path

import lazy_loader

# Run from a checkout, this folder hides the installed package, which holds the native module.
__path__ = extend_path(__path__, __name__)
__version__ = "0.5.0"
# The names of __init__.pyi load on first use, since torch and transformers take seconds to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
