from triton.backends import compiler


class Backend(compiler.BaseBackend):
    """Triton wants one beside each driver. The interpreter never calls it."""

    @staticmethod
    def supports_target(target):
        return target.backend == "npu"


Backend.__abstractmethods__ = frozenset()
