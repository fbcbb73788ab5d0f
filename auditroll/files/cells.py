"""Text for CSV files that people open."""


def inert(text: str | None) -> str | None:
    """A spreadsheet would run these as formulas."""
    return f"'{text}" if text and text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else text
