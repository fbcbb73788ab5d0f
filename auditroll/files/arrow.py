"""pyarrow, which is an optional dependency."""

from auditroll.errors import ConfigError

try:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv as arrow_csv
except ImportError:
    raise ConfigError(
        "Reading files needs pyarrow: install auditroll[files], or the package auditroll-files."
    ) from None

__all__ = ["arrow_csv", "pa", "pc"]
