"""`trt` is the edition in use. Importing this module imports TensorRT."""

from typing import TYPE_CHECKING, Any

from conformance.errors import Finding
from conformance.runtime import cuda, edition

EDITION = edition.load()

if TYPE_CHECKING:
    import tensorrt as trt
else:
    trt = EDITION.module

__all__ = ["EDITION", "LOG", "TRT_TYPES", "dtype_name", "trt"]

TRT_TYPES = {
    "float32": trt.DataType.FLOAT,
    "float16": trt.DataType.HALF,
    "bfloat16": trt.DataType.BF16,
    "int8": trt.DataType.INT8,
    "uint8": trt.DataType.UINT8,
    "int32": trt.DataType.INT32,
    "int64": trt.DataType.INT64,
    "bool": trt.DataType.BOOL,
}


def dtype_name(dtype: Any) -> str:
    return next((name for name, known in TRT_TYPES.items() if known == dtype), str(dtype))


class _Log(trt.ILogger):
    """TensorRT reports a failure by returning nothing and logging why. This keeps the why."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.errors: list[str] = []

    def log(self, severity: Any, message: str) -> None:
        if int(severity) <= int(trt.ILogger.Severity.ERROR):
            self.errors.append(message.strip())
            print(message, flush=True)  # should the process now abort, its output is all that remains

    def require(self, result: Any, action: str) -> Any:
        errors, self.errors = self.errors, []
        if result is None or result is False:
            reasons = "; ".join(list(dict.fromkeys(errors))[:3]) or "it gave no reason"
            lines = [f"TensorRT could not {action}: {reasons}", cuda.crowding()]
            raise Finding("error", "\n".join(filter(None, lines)))
        return result

    def create(self, kind: Any, action: str) -> Any:
        try:
            created = kind(self)
        except TypeError:  # how the bindings report a null pointer
            created = None
        return self.require(created, action)


LOG = _Log()
