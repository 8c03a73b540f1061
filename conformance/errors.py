"""The ways in which work stops. Each maps to one outcome or exit status."""

SYMPTOMS = {
    "mismatch": "an element is outside its budget",
    "bias": "the output as a whole leans one way",
    "unwritten": "part of an output was never written",
    "overrun": "memory outside an output or the workspace was written",
    "shape": "the number or the shapes of the outputs are wrong",
    "dtype": "an input or output does not have the dtype asked for",
    "transposes": "the converted graph holds more transposes than the case allows",
    "reload": "a saved plan or payload does not come back the same",
    "engine": "engines that must differ are shared, or their cache serves a wrong one or none",
    "leak": "GPU memory grows with each load of a plan",
    "contract": "a plugin breaks a rule of its contract",
    "refused": "a valid case was rejected as invalid",
    "accepted": "an invalid case was not refused clearly",
    "error": "a converter, plugin or TensorRT reported an error",
    "abort": "the worker process died",
    "hang": "the worker process passed its time limit",
    "cuda-error": "CUDA reported a fault",
    "out-of-memory": "the GPU had no memory left, which may be the doing of other processes",
    "reference": "Paddle's own answer is missing or wrong",
}


class BadInput(Exception):
    """The user gave a file, option or record that cannot be used. The message names the cause."""


class Verdict(Exception):
    """Ends one check. Verdicts cross from a worker to the test unchanged."""


class Finding(Verdict):
    """The thing under test is wrong, in the way that `symptom` names."""

    def __init__(self, symptom: str, message: str) -> None:
        super().__init__(symptom, message)
        self.symptom = symptom
        self.message = message

    @property
    def gist(self) -> str:
        """On one line, without the stack that Paddle prints around its errors."""
        return " ".join(self.message.rpartition("Error Message Summary:")[2].partition('\n  File "')[0].split()).strip(
            "- "
        )[:300]

    def __str__(self) -> str:
        return self.message


class Unsupported(Verdict):
    """The target says that it cannot handle a valid program."""


class InvalidProgram(Verdict):
    """The target says that the program itself makes no sense."""


class NotRun(Verdict):
    """This machine lacks something that the check needs."""
