"""Cards whose kernels can be chosen, and compiled, on a machine that lacks them."""

from stoker.ops.cuda.gpu import Gpu

CARDS = {
    "A100": Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 108, 163 * 1024),
    "A10": Gpu("NVIDIA A10", (8, 6), 72, 99 * 1024),
    "L40S": Gpu("NVIDIA L40S", (8, 9), 142, 99 * 1024),
    "H100": Gpu("NVIDIA H100 80GB HBM3", (9, 0), 132, 227 * 1024),
    "H200": Gpu("NVIDIA H200", (9, 0), 132, 227 * 1024),
    "B200": Gpu("NVIDIA B200", (10, 0), 148, 227 * 1024),
    "RTX5090": Gpu("NVIDIA GeForce RTX 5090", (12, 0), 170, 99 * 1024),
}
