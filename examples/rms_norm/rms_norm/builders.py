from opforge.op_builder import KernelBuilder


class RMSNormBuilder(KernelBuilder):
    NAME = "rms_norm"

    def cpu_sources(self):
        return ["rms_norm.cpp"]

    def cuda_sources(self):
        return ["rms_norm.cu"]
