"""What holds on the CPU alone: exact repeatability, flat memory and the thread pool."""

import multiprocessing
import os
import platform
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from test_encoder import PLAIN, images_for

from paddle_fused_vit.model import families
from paddle_fused_vit.model.head import ALL_TOKENS, Readout
from paddle_fused_vit.model.precision import PRECISIONS
from paddle_fused_vit.model.random_weights import random_weights
from paddle_fused_vit.model.vit_programs import Reading, vit_program
from paddle_fused_vit.native.runner import PackedProgram

WIDE = replace(PLAIN, img_size=(80, 88), embed_dim=136, mlp_dim=300)


def packed(spec, readout):
    program = PackedProgram(vit_program(spec, {"output": Reading(readout)}), random_weights(spec), "fp32")
    return lambda images: program(images)["output"]


def test_bits_depend_on_neither_threads_nor_batch_mates(target, set_threads):
    model, images = target.encoder(WIDE, random_weights(WIDE)), images_for(WIDE, 5)
    set_threads(1)
    alone = np.concatenate([model(image[None]) for image in images])
    for threads in (1, 2, 7, 64):
        set_threads(threads)
        np.testing.assert_array_equal(model(images), alone)


def test_a_batch_of_many_passes(base):
    model, images = base.encoder(WIDE, random_weights(WIDE), Readout()), images_for(WIDE, 700)
    np.testing.assert_array_equal(model(images)[[0, 350, 699]], model(images[[0, 350, 699]]))


@pytest.mark.parametrize("threads", [1, 64])
def test_workspace_of_vit_base_is_under_100_mb_at_any_batch(base, set_threads, threads):
    set_threads(threads)
    spec = families.spec_of("ViT_base_patch16_224", depth=1)
    model = base.encoder(spec, random_weights(spec), Readout()).native
    for batch in (1, 8, 1000, 10**7):
        assert model.plan(base.core.Call((0, "float32", (batch, 3, 224, 224))))[1] < 100e6


def test_a_thread_keeps_its_workspace_unless_that_is_huge():
    def resident_mb():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6

    spec = replace(PLAIN, any_size="crop", pos_embed=False, depth=1, embed_dim=8, num_heads=1, mlp_dim=8192)
    encoder = packed(spec, ALL_TOKENS)

    def run(side):
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        result = encoder(np.ones((1, 3, side, side), np.float32))
        return result, resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults

    first, _ = run(16)
    assert min(run(32)[1] for _ in range(9)) == 0
    before = resident_mb()
    run(640)  # 6,401 rows of 32 KB
    assert resident_mb() < before + 50
    np.testing.assert_array_equal(run(16)[0], first)


def test_eight_threads_on_two_models(base):
    models = [base.encoder(WIDE, random_weights(WIDE, seed)) for seed in (0, 1)]
    expected = [model(images_for(WIDE)) for model in models]

    def run(index):
        np.testing.assert_array_equal(models[index % 2](images_for(WIDE)), expected[index % 2])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, range(64)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_after_use(base, set_threads):
    set_threads(3)
    model = base.encoder(WIDE, random_weights(WIDE))
    expected = model(images_for(WIDE))
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(model(images_for(WIDE)), expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("isa", ["portable", "avx2", ""])
def test_every_kernel_runs_on_a_stack_of_64_kib(isa):
    code = """
import threading, numpy as np
from paddle_fused_vit.model import families, precision as precisions, random_weights, vit_programs
from paddle_fused_vit.native import core, runner
small = families.vit_spec(img_size=160, patch_size=8, embed_dim=128, depth=1, num_heads=1)
program = vit_programs.vit_program(small, {"output": vit_programs.output_of(small)})
weights, images = random_weights.random_weights(small), np.ones((2, 3, 160, 160), np.float32)
def run():
    for precision in precisions.PRECISIONS:
        assert core.choices(precision) and core.measure_ceiling(precision)
        assert np.isfinite(runner.PackedProgram(program, weights, precision)(images, threads=1)["output"]).all()
    print("done")
threading.stack_size(64 << 10)
threading.Thread(target=run).start()
"""
    assert python(f"exec({code!r})", FUSED_VIT_ISA=isa).stdout == "done\n"


def test_reports_name_the_number_format_that_runs(base):
    for precision in PRECISIONS[1:]:
        for reported, kernel in base.core.choices(precision):
            if precision == "bf16" and ("int16" in kernel or "vnni" in kernel):
                assert reported == "int16"
            elif precision == "int8" and not ("vnni" in kernel or kernel == "amx"):
                assert reported == "weight_only_int8"
            else:
                assert reported == precision
    code = "from paddle_fused_vit.native import core; print(*core.choose('int8'))"
    assert python(code, FUSED_VIT_ISA="portable").stdout == "weight_only_int8 portable-int16\n"


def test_a_gemm_plan_can_be_printed(base):
    def plan(rows, inputs, outputs, threads):
        fields = base.core.gemm_plan("fp32", rows, inputs, outputs, threads).split()
        return {key: int(value) for key, _, value in (field.partition("=") for field in fields)}

    alone, shared = plan(197, 768, 3072, 1), plan(197, 768, 768, 64)
    assert alone["mc"] >= 197 and alone["row_bands"] == alone["row_splits"] == 1
    assert alone["kc"] * alone["nr"] * 4 <= 16 << 10 and alone["panels"] * alone["nr"] == 3072
    assert shared["row_bands"] * shared["row_splits"] * shared["panels"] >= 6 * 64
    with pytest.raises(ValueError, match="A product has 1 to"):
        plan(2**30, 64, 2**24, 1024)


def test_workers_fall_asleep(base, set_threads):
    set_threads(4)
    base.encoder(WIDE, random_weights(WIDE))(images_for(WIDE))

    def states():
        fields = (open(f"/proc/self/task/{task}/stat").read().split() for task in os.listdir("/proc/self/task"))  # noqa: SIM115
        return {state for _, name, state, *_ in fields if name == "(fused_vit)"}

    for _ in range(500):
        if states() == {"S"}:
            break
        time.sleep(0.01)
    assert states() == {"S"}


def python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", f"import os, paddle_fused_vit as pfv; {code}"],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


def test_threads_default_to_the_allowed_cores():
    code = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(pfv.info()['threads'])"
    assert python(code).stdout == "1\n"


def test_isa_cap():
    assert (
        python("print(pfv.info()['isa'], pfv.info()['kernel'])", FUSED_VIT_ISA="portable").stdout
        == "portable portable\n"
    )
    assert (
        "FUSED_VIT_ISA must be one of portable, avx2, avx512, amx, but got 'sse'"
        in python("pfv.info()", FUSED_VIT_ISA="sse").stderr
    )


def test_bad_thread_count(set_threads):
    with pytest.raises(ValueError, match="must be 1 to 1024, but got 0"):
        set_threads(0)


def test_threads_default_to_a_containers_quota():
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("this kernel allows no mount namespace in which to show a quota")
    script = 'mount -t tmpfs none /sys/fs/cgroup && echo "50000 100000" > /sys/fs/cgroup/cpu.max && exec "$@"'
    code = "import paddle_fused_vit as pfv; print(pfv.info()['threads'])"
    assert subprocess.check_output(["unshare", "-rm", "sh", "-c", script, "sh", sys.executable, "-c", code]) == b"1\n"


def test_thread_pool_under_tsan(tmp_path):
    here, program = Path(__file__).parent, tmp_path / "stress"
    sources = [here / "thread_pool_stress.cc", here.parents[1] / "csrc/base/thread_pool.cc"]
    subprocess.run(
        [
            "c++",
            "-std=c++17",
            "-O1",
            "-g",
            "-fsanitize=thread",
            "-pthread",
            f"-I{here.parents[1] / 'csrc'}",
            *sources,
            "-o",
            program,
        ],
        check=True,
    )
    # TSan's memory map does not fit the widest address randomisation.
    assert subprocess.check_output(["setarch", platform.machine(), "-R", program]) == b"0 wrong\n"


def test_too_many_tokens_are_refused_before_any_work(base):
    spec = replace(PLAIN, any_size="crop", pos_embed=False)
    with pytest.raises(ValueError, match="1 to 65536 patches of 8x8, but 100000x100000 has 156250000"):
        base.encoder(spec, random_weights(spec)).native.plan(base.core.Call((0, "float32", (1, 3, 10**5, 10**5))))


@pytest.mark.slow
def test_offsets_past_2_to_the_31():
    spec = replace(PLAIN, img_size=(512, 512), patch_size=128, embed_dim=8, depth=1)
    encoder, images = packed(spec, spec.readout), np.zeros((2800, 3, 512, 512), np.float32)
    images[-1] = images_for(spec, 1)[0]
    assert images[:-1].size > 2**31
    np.testing.assert_array_equal(encoder(images)[-2:], encoder(images[-2:]))


def test_a_gpu_in_a_cpu_only_build_gets_the_command_that_rebuilds(base):
    if base.core.cuda_version():
        pytest.skip("this build has CUDA")
    with pytest.raises(ValueError, match=r"built without CUDA, because .*FUSED_VIT_CUDA=1 pip install"):
        replace(base, device=0, kernel=None).encoder(PLAIN, random_weights(PLAIN))
