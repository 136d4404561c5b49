"""The errors that hotloop raises on purpose."""


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the fix, in one or two lines."""


class DeviceError(RuntimeError):
    """A kernel failed to compile, to launch or to run. The message names the op."""


class TensorError(UserError, RuntimeError, ValueError):
    """An argument of the wrong type, device or shape. It is also what PyTorch's own ops would raise."""
