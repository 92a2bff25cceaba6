"""Who holds what: ``show``."""

from globaltensor._tools.pictures.picture import show

__all__ = ["show"]
