"""Documents that are translated in place: subtitles, HTML, XLIFF, gettext PO and plain text."""
