"""`python -m einloom` prints the version and what einloom will run on."""

import einloom as el
from einloom.codegen.machine import host_target, llvm
from einloom.runtime.cache import cache_folder


def main() -> None:
    target, gpus = host_target(), [el.cuda.get_device_name(number) for number in range(el.cuda.device_count())]
    print(f"einloom {el.__version__}, with LLVM {'.'.join(map(str, llvm().llvm_version_info))}")
    print(f"CPU target: {target.cpu} ({target.triple}), {8 * target.vector_bytes}-bit vectors")
    print(f"threads: {el.get_num_threads()}")
    print(f"GPU: {', '.join(gpus) or 'none'}")
    print(f"kernel cache: {cache_folder()}")


if __name__ == "__main__":
    main()
