"""nixlbench's flags, in its spellings."""

import re

import pytest
from installed_command import records_of, run
from store_servers import reserve_port

SHORT = "bench --backend=TCP --num_iter=16 --warmup_iter=0 --max_block_size=4096"

# All but runtime_type, which would ask for a second command.
NIXLBENCH_DEFAULTS = """
    config_file= benchmark_group=default worker_type=nixl backend=UCX initiator_seg_type=DRAM
    target_seg_type=DRAM scheme=pairwise mode=SG op_type=WRITE check_consistency=false
    total_buffer_size=8589934592 start_block_size=4096 max_block_size=67108864 start_batch_size=1
    max_batch_size=1 num_iter=1000 recreate_xfer=false reregister_mem=false prepared_xfer=false
    pipeline_depth=1 large_blk_iter_ftr=16 warmup_iter=100 num_threads=1 num_initiator_dev=1
    num_target_dev=1 enable_pt=false progress_threads=0 enable_vmm=false use_hugepages=false
    filepath= filenames= num_files=1 storage_enable_direct=false gds_batch_pool_size=32
    gds_batch_limit=128 gds_mt_num_threads=1 device_list=all etcd_endpoints= asio_address=127.0.0.1
    asio_port=12345 randomize_location_mode=none randomize_location_mode_seed=0 posix_api_type=AIO
    posix_ios_pool_size=65536 posix_kernel_queue_size=256 gpunetio_device_list=0 gpunetio_oob_list=
    obj_access_key= obj_secret_key= obj_session_token= obj_bucket_name= obj_scheme=http
    obj_region=eu-central-1 obj_use_virtual_addressing=false obj_endpoint_override=
    obj_req_checksum=supported obj_ca_bundle= obj_crt_min_limit=0 obj_accelerated_enable=false
    obj_accelerated_type= azure_blob_account_url= azure_blob_container_name=
    azure_blob_connection_string= infinia_config_file= hf3fs_iopool_size=64
    gusli_client_name=NIXLBench gusli_max_simultaneous_requests=32 gusli_config_file=
    gusli_device_byte_offsets= gusli_device_security= gusli_try_use_uring=false use_device_api=false
"""


@pytest.mark.parametrize("sign", ["=", " "])
def test_every_flag_is_accepted_at_its_default(sign):
    flags = [
        f"--{flag if flag.endswith('=') else flag.replace('=', sign)}"
        for flag in NIXLBENCH_DEFAULTS.split()
    ]
    (row,) = records_of(f"bench {' '.join(flags)} --max_block_size=4096 --num_iter=17")
    assert (row["block_size"], row["iterations"]) == (4096, 32)


def test_the_other_spellings_of_gflags():
    (row,) = records_of(
        f"{SHORT} -op_type READ --num-threads=0x2 --check_consistency=YES --scattered --noscattered"
    )
    settings = [row[key] for key in ("op_type", "num_threads", "check_consistency", "scattered")]
    assert settings == ["READ", 2, True, False]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--worker_type nvshmem", "--worker_type cannot be honoured: only"),
        ("--enable_vmm --target_seg_type=VRAM", "--enable_vmm cannot be honoured"),
        ("--use_device_api=1", "--use_device_api cannot be honoured"),
        ("--backend=OBJ --obj_accelerated_enable", "--obj_accelerated_enable cannot be honoured"),
        ("--backend=POSIX --posix_api_type=SPDK", "--posix_api_type must be"),
        ("--file_path=/tmp", "--file_path is not supported"),
        ("--param streams=17", "it takes 1 to 16"),
        ("--runtime_type=MPI", "--runtime_type must be ETCD or ASIO"),
        ("--mode=XG", "--mode"),
        ("--format=xml", "--format"),
        ("--num_target_dev=2", "--scheme pairwise needs as many of each"),
        ("--scheme=onetomany --num_initiator_dev=2", "needs one initiator"),
        ("--scheme=manytoone --num_target_dev=2", "needs one target"),
        ("--scheme=tp --num_initiator_dev=2 --num_target_dev=3", "to divide the other"),
        ("--num_initiator_dev=65", "--num_initiator_dev"),
        ("--runtime_type=ASIO --scheme=tp --num_target_dev=2", "ASIO joins two processes"),
        ("--asio_port=4000", "need --runtime_type ASIO"),
        ("--prepared_xfer --reregister_mem", "--reregister_mem does not go with"),
        ("--randomize_location_mode=shuffled", "--randomize_location_mode must be"),
        ("--progress_threads=1 --noenable_pt", "--progress_threads needs --enable_pt"),
        ("--pool_size=4096", "--pool_size needs --scattered"),
        ("--scattered --total_buffer_size=65536", "--pool_size (536870912) does not fit"),
        ("--pipeline_depth=3 --total_buffer_size=8192", "--total_buffer_size"),
        ("--tokens_per_block=32", "--tokens_per_block needs --model_config"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_reason(flags, complaint):
    result = run(f"{SHORT} {flags}")
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr


@pytest.mark.parametrize(
    "flags",
    [
        "--filepath=/absent --filenames=a,b,c --num_files=2 --storage_enable_direct=True",
        "--posix_api_type=URING --posix_ios_pool_size=8 --gds_batch_limit=1 --enable_vmm=1",
        "--obj_secret_key=hush --obj_accelerated_enable=1 --azure_blob_connection_string=hush",
        "--hf3fs_iopool_size=1 --gusli_try_use_uring=1 --randomize_location_mode=bytealigned",
    ],
)
def test_each_flag_that_has_no_use_gets_a_warning(flags):
    result = run(f"{SHORT} --check_consistency {flags}")
    assert result.returncode == 0, result.stderr
    warned = re.findall(r"^kvferry: warning: (--\w+) has no effect: ", result.stderr, re.MULTILINE)
    assert sorted(warned) == sorted(re.findall(r"--\w+", flags))
    assert "hush" not in result.stdout + result.stderr


def test_a_lone_pair_uses_every_device_of_the_list():
    assert "each process uses all 2" in run(f"{SHORT} --device_list=lo,lo").stderr
    assert records_of(f"{SHORT} --device_list=lo,lo")
    result = run(f"{SHORT} --device_list=lo,absent0")
    assert (result.returncode, "absent0" in result.stderr) == (2, True)


def test_a_missing_backend_is_named_without_waiting_for_a_peer():
    with reserve_port() as holder:
        meeting = f"--runtime_type=ASIO --asio_port={holder.getsockname()[1]} --peer_timeout=1"
        result = run(f"bench --backend=GPUNETIO --gpunetio_device_list=0,1 {meeting}")
    assert (result.returncode, "there is no backend 'GPUNETIO'" in result.stderr) == (2, True)


def test_a_config_file_gives_what_the_command_line_does_not(tmp_path):
    path = tmp_path / "bench.toml"
    path.write_text(
        '# One row\nop_type = "READ"\nstart_block_size = 2_500\nnum_iter = 99\n'
        "check_consistency = true\n"
    )
    (row,) = records_of(f"{SHORT} --config_file {path}")
    settings = [row[key] for key in ("op_type", "block_size", "iterations", "check_consistency")]
    assert settings == ["READ", 2500, 16, True]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (None, "No such file"),
        ("mode = 'SG'\nscheme", "line 2"),
        ("colour = 'red'", "cannot set colour"),
        ("[bench]\nmode = 'SG'", "cannot set bench.mode"),
        ("config_file = 'other'", "cannot set config_file"),
        ("mode = 'SG'\nmode = 'MG'", "sets mode twice"),
        ("num_threads = 1.5", "--num_threads must be a whole number"),
        ("use_device_api = true", "--use_device_api cannot be honoured"),
    ],
)
def test_a_bad_config_file_is_refused(tmp_path, text, complaint):
    path = tmp_path / "bench.toml"
    if text:
        path.write_text(text)
    result = run(f"{SHORT} --config_file {path}")
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr
