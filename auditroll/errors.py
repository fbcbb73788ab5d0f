"""Expected failures. Each message gives the cause and the next step."""


class AuditrollError(Exception):
    exit_status = 1


class ConfigError(AuditrollError):
    exit_status = 2


class BlockedError(AuditrollError):
    """Another session held what we needed for longer than we wait."""


class StandbyError(AuditrollError):
    """The server takes no writes."""
