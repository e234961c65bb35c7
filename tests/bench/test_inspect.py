"""`tileattn inspect`, on the real compiler."""

import pytest

from tileattn_bench.workload import Case

pytestmark = pytest.mark.slow


def test_one_config_and_its_dump(command, tmp_path):
    text = command("inspect decode --arch sm_90 --kv-dtype fp8 --dump", tmp_path)
    assert all(words in text for words in ("registers", "last wave", "per KiB", "LDGSTS.16B", "HMMA", "(default)"))
    assert "Modelled time" in text and "limited by memory" in text and "Nothing was run or timed" in text
    assert "softmax.py:" in text and "standard.py" not in text
    kept = {path.suffix for path in tmp_path.glob("decode_kernel.*") if path.stat().st_size}
    assert kept == {".ttir", ".ttgir", ".llir", ".ptx", ".sass", ".cubin"}


def test_a_grid_flags_what_does_not_fit(command):
    grid = "inspect prefill --arch 89 --jobs 1 --config block_m=16,block_n=64,num_warps=4,num_stages=2,8"
    found = [(each["rank"], each["kernels"][0]["flag"]) for each in command(f"{grid} --json")["results"]]
    assert found == [(1, ""), (None, "does not fit shared memory")]
    assert "does not fit shared memory" in command(grid)


def test_the_model_is_shown_for_wgmma_and_labelled(command):
    small = "inspect prefill --dim 64 --jobs 1 --config block_m=64,block_n=32,num_warps=4,num_stages=2"
    assert "modelled tensor use" in command(small)
    modelled = command(f"{small} --json")["results"][0]["kernels"][0]["modelled"]
    assert list(modelled) == ["deep", "4", "2"] and all(0.1 < each["tensor_share"] < 1 for each in modelled.values())


def test_a_grid_is_ranked_by_useful_work_and_not_by_instructions_per_mma(command):
    grid = "inspect prefill --jobs 1 --json --config block_m=64,128,block_n=64,num_warps=8"
    small, default = command(grid)["results"]
    assert small["kernels"][0]["loops"][0]["per_matrix"] < default["kernels"][0]["loops"][0]["per_matrix"]
    assert [(each["rank"], each["default"]) for each in (small, default)] == [(2, False), (1, True)]
    assert small["modelled_us"] > 1.3 * default["modelled_us"] and default["ranked_by"] == "modelled time"
    assert small["per_unit"] > 1.3 * default["per_unit"]
    (kernel,) = default["kernels"]
    busy = kernel["prediction"]["lap"]["busy"]["tensor cores"]
    assert busy == pytest.approx(kernel["modelled"]["4"]["tensor_share"], abs=0.01)
    assert default["modelled_us"] > Case(**default["case"]).cost.flops / 790e6  # no kernel outruns a plain matmul


@pytest.mark.long
@pytest.mark.parametrize(("kernel", "published_us"), [("prefill", 4817), ("backward", 15308)])
def test_the_model_is_as_near_to_flash_attention_3_as_its_page_says(command, kernel, published_us):
    (result,) = command(f"inspect {kernel} --jobs 1 --json --batch 4 --heads 48 --kv-heads 48 --seq 8k")["results"]
    assert 0.83 < result["modelled_us"] / published_us < 1.05


@pytest.mark.parametrize(
    "options, token_bytes, keys",
    [("--latent --heads 16", 1152, 8192), ("--top-k 2k --kv-dtype int8 --v-dtype int4", 192, 8 * 2048)],
)
def test_decode_counts_the_bytes_that_the_cache_holds_and_the_keys_that_are_read(command, options, token_bytes, keys):
    (result,) = command(f"inspect decode --jobs 1 --json --batch 512 {options}")["results"]
    (kernel,) = result["kernels"]
    loop, tile_kib = kernel["loops"][0], result["config"]["block_n"] * token_bytes / 1024
    assert loop["inner"] and loop["per_kib"] == pytest.approx(loop["instructions"] * kernel["warps"] / tile_kib)
    assert 0.9 < result["per_unit"] / loop["per_kib"] < 2 and result["parts_us"]["inner tiles"] > 0
    assert 1 < result["modelled_us"] / (512 * keys * token_bytes / 3e6) < 3


def test_bad_input(command):
    command("inspect prefil", fails="MODULE:FUNCTION")
    command("inspect decode --gpu T4", fails="H100")
    command("inspect decode --flops 1e9", fails="a kernel of your own")
    command("inspect decode --arch sm_75", fails="sm_80")
    command("inspect decode --config tma=true", fails="got 'tma'")
    command("inspect decode --q-len 4k", fails="runs the prefill kernel")
    command("inspect decode --dump", __file__, fails="needs a folder")
