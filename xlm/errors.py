"""The errors that the library raises. Each message names the cause and the way out."""


class XLMError(Exception):
    """Base class of every error that a user can put right."""


class OptionError(XLMError):
    """An option is unknown, out of range, or at odds with another."""


class DataError(XLMError):
    """A corpus, prompt or vector file is missing or cannot be read as meant."""


class CheckpointError(XLMError):
    """A checkpoint or vocabulary is missing, damaged, or unfit for what was asked of it."""


class StorageError(XLMError):
    """The run folder, the cache or an output file cannot be written."""


class TrainingError(XLMError):
    """Training cannot go on: it diverged or ran out of memory."""


class XLMWarning(UserWarning):
    """A prompt was answered, but perhaps not as meant."""
