"""ISA-L's inflate and CRC, which are several times faster than zlib's, where it is installed."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import zlib
else:
    try:
        from isal import isal_zlib as zlib
    except ImportError:  # it has wheels for the common processors only
        import zlib

__all__ = ["zlib"]
