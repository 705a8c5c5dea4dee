"""The driver against the code that a card would use, and the compiler that Triton needs."""

import json
import shutil
import struct
import sys

import pytest
import zstandard

from eagle3pipe.system.errors import Refusal
from flows.config import load_settings
from tests.preflight.bench import checks_for, write
from tests.vllm.environment import ENVIRONMENT, needs_vllm

pytestmark = pytest.mark.slow

CORE, EXPERTS = "_C.abi3.so", "_moe_C.abi3.so"
FA2, FA3 = (f"vllm_flash_attn/_vllm_fa{version}_C.abi3.so" for version in (2, 3))
QUANTIZED = {"quant_method": "compressed-tensors"}


def code(architecture, ptx=None, kernel="add", flags=0):
    """Machine code, or PTX of that version."""
    payload = zstandard.compress(f".entry {kernel}".encode())
    major, minor = ptx or (1, 7)
    header = struct.pack(
        "<HHIQI4xHHI8xQ", 1 if ptx else 2, 0x101, 64, 64, len(payload), minor, major, architecture, flags
    )
    return header.ljust(64, b"\0") + (payload if kernel else b"").ljust(64, b"\0")


def install(bench, name, *fat_binaries):
    path = bench.site / "vllm" / name
    path.parent.mkdir(exist_ok=True)
    joined = map(b"".join, fat_binaries)
    path.write_bytes(b"".join(struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(each)) + each for each in joined))
    return bench


NEW, NATIVE = code(80, (9, 2)), [code(80), code(90), code(120)]
# A library's fat binaries, the card, and the CUDA that they need beyond 13.0.
CASES = {
    "only new PTX beside others with machine code": (CORE, [NATIVE, [code(80), NEW]], "12.0", "13.2"),
    "new PTX that machine code makes needless": (CORE, [[*NATIVE, NEW]], "12.0", None),
    "machine code of an older minor": (CORE, [[code(80), NEW]], "8.9", None),
    "PTX of the driver's own age": (CORE, [NATIVE, [code(80, (9, 0))]], "12.0", None),
    "the newest architecture's PTX is taken": (CORE, [NATIVE, [NEW, code(90, (9, 1))]], "12.0", "13.1"),
    "the highest of several": (CORE, [NATIVE, [code(80, (9, 1))], [code(80, (9, 3))]], "12.0", "13.3"),
    "PTX for later cards": (CORE, [NATIVE, [code(100, (9, 2))]], "9.0", None),
    "PTX for one other architecture": (CORE, [NATIVE, [code(90, (9, 2), flags=1 << 20)]], "12.0", None),
    "PTX for another family": (CORE, [NATIVE, [code(100, (9, 2), flags=1 << 21)]], "12.0", None),
    "machine code for one other architecture": (
        CORE,
        [NATIVE, [code(120, flags=1 << 20), NEW]],
        "12.1",
        "13.2",
    ),
    "PTX that was stripped out": (CORE, [NATIVE, [code(80, (9, 2), kernel="")]], "12.0", None),
    "FlashAttention 2 on SM120": (FA2, [[code(80), NEW]], "12.0", "13.2"),
    "FlashAttention 2 on Hopper, without 3": (FA2, [[code(80), NEW]], "9.0", "13.2"),
    "a library that the run does not need": ("_flashmla_C.abi3.so", [[NEW]], "12.0", None),
}


@pytest.mark.parametrize("case", CASES)
def test_each_fat_binary_is_judged_by_the_code_that_the_card_would_use(bench, case):
    name, fat_binaries, capability, needed = CASES[case]
    checks = install(bench.vllm(capability=capability), name, *fat_binaries).run()
    assert (checks["driver"].status, checks["kernels"].status) == ("fail" if needed else "pass", "pass")
    if needed:
        assert f"needs CUDA {needed}" in checks["driver"].message and needed in checks["driver"].fix
        assert bench.gpus(1, capability, cuda=needed).run()["driver"].status == "pass"


def test_kernels_count_only_if_the_run_would_use_them(bench):
    install(bench.vllm(capability="9.0"), EXPERTS, NATIVE, [code(80, (9, 2), "marlin_moe")])
    install(install(bench, FA2, [code(80), NEW]), FA3, [code(90, flags=1 << 20)])
    assert bench.run()["driver"].status == "pass"
    assert bench.gpus(1, "12.0").run()["driver"].status == "fail"
    assert bench.set(engine__args=["--attention-backend", "TRITON_ATTN"]).run()["driver"].status == "pass"
    fp8 = bench.edit_json("config.json", quantization_config={"quant_method": "fp8"})
    assert fp8.run()["driver"].status == "pass"
    check = bench.edit_json("config.json", quantization_config=QUANTIZED).run()["driver"]
    assert (check.status, f"1 in {EXPERTS}" in check.message) == ("fail", True)
    assert bench.set(engine__env__VLLM_ENABLE_CUDA_COMPATIBILITY="1").run()["driver"].status == "warn"


def described(bench, *overrides):
    places = [f"model.path={bench.model}", f"data.path={bench.data}", f"run.dir={bench.folder / 'run'}"]
    quick = ["engine.args=[--port,1]", "until=preflight"]  # refused before vLLM is imported
    kimi = ["+model=kimi_k25", "evaluate.baseline=null"]  # no hub is asked
    settings = load_settings([*kimi, "hardware=sm120x8", *places, *quick, *overrides])
    return {check.id: check for check in checks_for(settings, ["extract"])}


def test_a_described_machine_is_judged_only_with_its_cuda_and_a_gpu_build(bench):
    here = [f"engine.python={sys.executable}", f"engine.env.PYTHONPATH={bench.site}"]
    install(bench.vllm(count=0), FA2, [NEW])
    assert "hardware.cuda" in described(bench, *here)["driver"].message
    assert described(bench, *here, "hardware.cuda=13.0")["driver"].status == "fail"
    assert (
        "install-engine"
        in described(bench, "engine.python=/no/python", "hardware.cuda=13.0")["driver"].message
    )
    for library in bench.site.rglob("*.so"):
        library.unlink()
    assert described(bench, *here, "hardware.cuda=13.0")["driver"].status == "skip"


@pytest.mark.vllm
@needs_vllm
@pytest.mark.parametrize(
    ("cuda", "status"), [("12.9", "fail"), ("13.0", "fail"), ("13.1", "fail"), ("13.2", "pass")]
)
def test_the_official_wheel_needs_cuda_13_2_on_sm120(bench, cuda, status):
    bench.edit_json("config.json", quantization_config=QUANTIZED)
    wheel = [f"engine.python={sys.executable}", f"engine.env.PYTHONPATH={ENVIRONMENT / 'official-kernels'}"]
    checks = described(bench, *wheel, f"hardware.cuda={cuda}")
    assert (checks["driver"].status, checks["kernels"].status) == (status, "pass")
    if status == "fail":
        for words in ("needs CUDA 13.2", "76 in _vllm_fa2_C", "11 in _moe_C"):
            assert words in checks["driver"].message


def test_triton_needs_a_compiler_that_works(bench):
    assert bench.vllm().run()["compiler"].status == "pass"
    check = bench.set(engine__env__CC="no-such-cc").run()["compiler"]
    assert (check.status, "finds no no-such-cc" in check.message) == ("fail", True)
    check = bench.set(engine__env__CC=shutil.which("false")).run()["compiler"]
    assert (check.status, "false fails" in check.message) == ("fail", True)
    del bench.settings["engine"]["env"]["CC"]
    check = bench.set(engine__env__PATH=str(bench.folder)).run()["compiler"]
    assert (check.status, "finds no gcc or clang" in check.message) == ("fail", True)


def test_triton_needs_the_headers_of_the_engines_own_python(bench):
    headless = f"import sysconfig\nsysconfig.get_path = lambda *_: {json.dumps(str(bench.folder))}"
    write(bench.vllm().site, {"sitecustomize.py": headless})
    check = bench.run()["compiler"]
    assert (check.status, "Python.h" in check.message, "python3-dev" in check.fix) == ("fail", True, True)


def test_training_needs_a_compiler_too(bench):
    bench.gpus(1).set(hardware__env={"CC": "no-such-cc"}).remaining = ["train"]
    checks = bench.run()
    assert (checks["compiler"].status, "of training" in checks["compiler"].message) == ("fail", True)
    assert checks["train_step"].status == "skip"


@pytest.mark.parametrize("value", ["580.65", "580.65.06", "abc", "'13,0'", "9"])
def test_a_value_that_is_no_cuda_version_is_refused(value):
    with pytest.raises(Refusal, match=r"hardware.cuda=.*like 13.0.*not its driver version"):
        load_settings(["+model=kimi_k25", f"hardware.cuda={value}"])
    assert load_settings(["+model=kimi_k25", "hardware.cuda=13"]).hardware.cuda == "13.0"
