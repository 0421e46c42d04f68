"""`pipeline import`, from its input to the settings that its recipe composes to."""

import codecs
import json
import re
import shlex
from pathlib import Path

import pytest

from pipeline.config.compose import compose
from pipeline.config.keys import KEYS, canonical_key, setting_of
from pipeline.importing.programs import PROGRAMS
from tests.conftest import ROOT, command
from tests.importing.conftest import BUILD, CONVERT, RUN, in_one_note, on_one_line, report, settings, undecided
from tests.problems import only_problem

LLAMA = "meta-llama/Llama-2-7b-chat-hf"
HINT = r"(?m)[Tt]ry (\S+=\S+)\.$"

# The script; the flags that one line must name; and what the plan must have.
REPORTS = {
    "too few ranks": (
        f"python llama.py {LLAMA} out --world-size=2 --tensor-parallelism=2 --dtype=bfloat16 --gpus-per-node=2 "
        "--max-batch-size=1 --max-prompt-length=3000 --max-new-tokens=1096 --max-beam-width=1",
        [("--tensor-parallelism 2", "with no mpirun -n")],
        {"parallel.tp": 2, "dtype.compute": "bfloat16", "limits.max_input_len": 3000, "limits.max_seq_len": 4096},
    ),
    "Triton's rank count": (
        "python build.py --model_dir THUDM/chatglm2-6b\npython3 scripts/launch_triton_server.py --world_size=4",
        [("--tp_size 1 by default", "--world_size 4")],
        {"parallel.tp": 1, "serve.name": "triton", "model.variant": "chatglm2"},
    ),
    "Triton's launcher alone": (
        "python3 scripts/launch_triton_server.py --world_size=4",
        [("--tp_size", "--world_size 4")],
        {"parallel.tp": 1, "serve.name": "triton"},
    ),
    "accidental batch": (
        f"python convert_checkpoint.py --model_dir {LLAMA} --dtype float16 --tp_size 2\n"
        "trtllm-build --gemm_plugin auto\n"
        "mpirun -n 2 --allow-run-as-root --oversubscribe python3 ../run.py --max_output_len 128 "
        f"--max_input_length 32768 --input_file book.txt --tokenizer_dir {LLAMA}",
        [("--input_file", "--max_batch_size 2048"), ("--max_input_length 32768", "--max_num_tokens 8192")],
        {"parallel.tp": 2, "prompts.overflow": "keep_end", "backend.options": {"gemm_plugin": "auto"}},
    ),
    "beams": (
        "python build.py --model_version v1_13b --dtype float16 --world_size 2 --use_gemm_plugin float16 "
        "--use_gpt_attention_plugin float16 --enable_context_fmha --use_inflight_batching --paged_kv_cache "
        "--remove_input_padding --parallel_build\nmpirun -n 2 python run.py --max_output_len=512 --num_beams 2",
        [("--max_beam_width 1 by default", "--num_beams 2")],
        {"parallel.tp": 2, "generation.num_beams": 2, "model.source": "baichuan-inc/Baichuan-13B-Chat"},
    ),
}


@pytest.mark.parametrize("case", REPORTS)
def test_a_report_imports_to_a_plan_with_its_mismatch_named(cli, imported, llama, case):
    script, pairs, planned = REPORTS[case]
    Path("book.txt").write_bytes(b"A line.\r\\n" * 3000)
    outcome = imported(script)
    assert all(on_one_line(outcome.err, pair) for pair in pairs), outcome.err
    more = [llama.override] if "model.source" in undecided(outcome) else []
    Path("book.txt").write_text("A line.\n")
    plan = json.loads(cli("plan", "recipe=recipe.yaml", "hardware=a100_80gb", *more, "--json").out)
    assert {key: plan["settings"][key] for key in planned} == planned


@pytest.mark.long
def test_an_imported_recipe_runs_on_the_ranks_and_beams_that_the_script_got_wrong(cli, imported, llama):
    imported(
        f"python convert_checkpoint.py --model_dir {llama.path} --tp_size 2 --dtype float32",
        "trtllm-build --max_batch_size 2",
        "python run.py --max_output_len 3 --num_beams 2 --input_text Hello",
    )
    cli("run", "recipe=recipe.yaml", "backend=numba")
    by_import = Path("outputs/latest/generations.jsonl").read_text()
    typed = ("generation.num_beams=2", "generation.max_new_tokens=3", "prompts.text=Hello", "prompts.chat=false")
    again = cli("run", llama.override, "parallel=tp2", "dtype=float32", "limits.max_batch_size=2", *typed)
    assert again.statuses[:2] == ["cached", "cached"]
    assert again.rows[0]["text"] == json.loads(by_import)["text"]


def test_commands_that_agree_bring_no_word(imported):
    outcome = imported(
        f"{CONVERT} --tp_size 2 --pp_size 2 --dtype bfloat16 --use_weight_only --weight_only_precision int4",
        f"{BUILD} --max_beam_width 4 --max_seq_len 512 --gemm_plugin bfloat16 --use_fused_mlp disable --workers 2",
        f"mpirun -np 4 {RUN} --num_beams 2 --tokenizer_dir ./m",
    )
    assert outcome.err == ""
    expected = {
        "parallel.pp": 2,
        "dtype.weights": "int4",
        "limits.max_beam_width": 4,
        "model.tokenizer": None,
        "backend.options": {"gemm_plugin": "auto", "use_fused_mlp": False, "workers": 2},
    }
    assert settings(*expected) == expected


@pytest.mark.parametrize(
    ("lines", "named", "expected"),
    [
        (
            [f"{CONVERT} --tp_size 2 --pp_size 2", BUILD, f"srun -n2 --mpi=pmix {RUN}"],
            ("--tp_size 2 --pp_size 2", "srun -n 2"),
            {"parallel.tp": 2, "parallel.pp": 2},
        ),
        ([CONVERT, BUILD, f"mpirun -n 2 bash -c '{RUN}'"], ("--tp_size 1 by default", "-n 2"), {"parallel.tp": 1}),
        (["python build.py --world_size 4 --tp_size 2"], ("--tp_size 2", "--world_size 4"), {"parallel.tp": 2}),
        ([f"{CONVERT} --tp_size 2", f"{BUILD} --tp_size 4"], ("--tp_size 2", "--tp_size 4"), {"parallel.tp": 2}),
        (
            [f"{CONVERT} --tp_size 2", BUILD, "python launch_triton_server.py"],
            ("--tp_size 2", "--world_size 1 by default"),
            {"serve.name": "triton"},
        ),
        (["CUDA_VISIBLE_DEVICES=0 vllm serve a/b -tp 2"], ("-tp 2", "CUDA_VISIBLE_DEVICES=0"), {"parallel.tp": 2}),
        (
            [f"{BUILD} --max_beam_width 2", f"{RUN} --num_beams 4"],
            ("--max_beam_width 2", "--num_beams 4"),
            {"limits.max_beam_width": "auto", "generation.num_beams": 4},
        ),
        (
            [BUILD, "python fill_template.py -i config.pbtxt engine_dir:engine,max_beam_width:2"],
            ("--max_beam_width 1 by default", "max_beam_width:2"),
            {"limits.max_beam_width": 2},
        ),
        (
            [CONVERT, f"{BUILD} --max_batch_size 4", "trtllm-serve engine/ --max_batch_size 16"],
            ("--max_batch_size 4", "--max_batch_size 16"),
            {"limits.max_batch_size": 16, "model.source": "./m", "backend.name": "trtllm"},
        ),
        (
            ["python build.py --max_input_len 100 --max_output_len 4", RUN],
            ("--max_output_len 4", "--max_output_len 8"),
            {"limits.max_seq_len": 108},
        ),
        ([f"{BUILD} --max_seq_len 8", RUN], ("--max_seq_len 8", "--max_output_len 8"), {"limits.max_seq_len": "auto"}),
        (
            [f"{BUILD} --max_input_len 64 --max_seq_len 32"],
            ("--max_input_len 64", "--max_seq_len 32"),
            {"limits.max_input_len": "auto", "limits.max_seq_len": 32},
        ),
        (
            [f"{BUILD} --max_input_len 64", f"{RUN} --max_input_len 99"],
            ("--max_input_len 64", "--max_input_len 99"),
            {"limits.max_input_len": 64, "prompts.overflow": "keep_end"},
        ),
        (
            [f"{CONVERT} --dtype bfloat16", f"{BUILD} --gemm_plugin float16"],
            ("--dtype bfloat16", "--gemm_plugin float16"),
            {"backend.options": {"gemm_plugin": "auto"}},
        ),
        (
            [f"{CONVERT} --weight_only_precision int4"],
            ("--weight_only_precision int4", "--use_weight_only"),
            {"dtype.weights": "auto"},
        ),
    ],
)
def test_a_mismatch_names_both_flags_and_is_mended(imported, lines, named, expected):
    assert on_one_line(imported(*lines).err, named)
    assert in_one_note(report().mismatches[:1], named)
    assert settings(*expected) == expected


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (
            "docker run --gpus all --name vllm -p 80:80 vllm/vllm-openai:v0.8 --model a/b --max-model-len 8K -pp 2",
            {"model.source": "a/b", "limits.max_seq_len": 8192, "parallel.pp": 2, "backend.name": "vllm"},
        ),
        (
            "vllm serve --enforce-eager a/b --dtype half --max_num_seqs=4 --port 81 --trust-remote-code --tensor-par 2",
            {"model.source": "a/b", "dtype.compute": "float16", "limits.max_batch_size": 4, "parallel.tp": 2},
        ),
        ("nohup python3.11 -u -m vllm.entrypoints.openai.api_server --model a/b &", {"model.source": "a/b"}),
        (
            "trtllm-serve serve a/b --tp_size 2 --kv_cache_free_gpu_memory_fraction 0.8",
            {"backend.name": "trtllm_torch", "backend.options": {"kv_cache_config": {"free_gpu_memory_fraction": 0.8}}},
        ),
        ("vllm serve a/b -tp auto", {"parallel.tp": "auto"}),
        ("trtllm-serve a/b --backend trt", {"backend.name": "trtllm"}),
        ("optimum-cli export trtllm a/b --tp 2 --max-output-length 99", {"parallel.tp": 2, "limits.max_seq_len": 99}),
        ("python quantize.py --model_dir a/b --qformat int4_wo", {"dtype.weights": "int4"}),
        (f"{CONVERT} --use_weight_only", {"dtype.weights": "int8"}),
        (f"mpirun -n 2 {RUN} --tokenizer_dir t", {"engine": "engine", "model.tokenizer": "t", "parallel.tp": 1}),
        (f"{RUN} --temperature 0.7 --top_p 0.9", {"generation.temperature": 0, "generation.top_p": 1}),
        (f"{RUN} --top_k 0 --top_p .9", {"generation.temperature": 1, "generation.top_p": 0.9}),
        (f"{RUN} --top_k 40 --top_p 0 --temperature 0.7", {"generation.temperature": 0.7, "generation.top_p": 1}),
        (
            'export B=4; docker exec -e B box bash -lc "cd /app && trtllm-build --max_batch_size \\$B" | tee log',
            {"limits.max_batch_size": 4},
        ),
        ("ssh gpu1 'trtllm-build --max_batch_size 4'", {"limits.max_batch_size": 4}),
        (f"ssh gpu1 {RUN} --input_text 'a b'", {"prompts.text": "a b"}),
        ("ssh gpu1 bash -c 'trtllm-build --max_batch_size 4'", {"limits.max_batch_size": 4}),
        (f"{CONVERT} --tp_size 2; {BUILD}; CUDA_VISIBLE_DEVICES=0 mpirun -H a,b -n 2 {RUN}", {"parallel.tp": 2}),
        (f"{BUILD} --build_config b.json; {RUN} --num_beams 2", {"generation.num_beams": 2}),
        ("$PYTHON $ROOT/convert_checkpoint.py --model_dir $HOME/m", {"model.source": "~/m"}),
        ("```bash\n$ trtllm-build \\ \n  --max_batch_size 4\n```", {"limits.max_batch_size": 4}),
    ],
)
def test_flags_become_settings(imported, script, expected):
    imported(script)
    assert report().mismatches == []
    assert settings(*expected) == expected


def test_every_flag_of_every_program_has_a_setting():
    keys = {flag: canonical_key(flag) for program in PROGRAMS for flag in program.standard_flags.split()}
    assert [flag for flag, key in keys.items() if key != "dtype" and setting_of(key or "") not in KEYS] == []


def test_of_several_engines_all_are_checked_and_the_last_is_imported(imported):
    outcome = imported(
        'make() { python convert_checkpoint.py --model_dir m --tp_size $1 --output_dir "$OUT/c$1"',
        "  trtllm-build --checkpoint_dir $OUT/c$1 --output_dir $OUT/e$1; }",
        "make 2; make 4",
        "mpirun -n 2 python run.py --engine_dir $OUT/e4 --max_output_len 5",
        "mpirun -n 2 python run.py --engine_dir $OUT/e2 --max_output_len 6",
    )
    assert on_one_line(outcome.err, ("--tp_size 4", "-n 2 (line 4)"))
    assert in_one_note(report().left_out, ["run.py (line 4)", "engine"])
    assert settings("parallel.tp", "generation.max_new_tokens") == {"parallel.tp": 2, "generation.max_new_tokens": 6}


@pytest.mark.parametrize(
    ("script", "kind", "facts"),
    [
        (f"{BUILD} --made_up 3 --max_draft_len 4", "left_out", ["--made_up, --max_draft_len"]),
        (f"{BUILD} --max_batch_size many", "left_out", ["--max_batch_size many", "limits.max_batch_size=many"]),
        (f"{BUILD} --max_batch_size", "left_out", ["--max_batch_size.", "value"]),
        (f"{BUILD} \\\n # --workers 2 \\\n --max_batch_size 4", "left_out", ["--max_batch_size (line 3)", "backslash"]),
        (f"{CONVERT} --use_weight_only --weight_only_precision int4_awq", "left_out", ["int4_awq", "int8", "fp8"]),
        (f"{RUN} --input_text a b", "left_out", ["--input_text", "prompts.text"]),
        (f"{RUN} --input_file ids.npy", "left_out", ["ids.npy", "token ids"]),
        (f"{RUN} --temperature 0.7", "left_out", ["--temperature 0.7", "--top_k 1", "greedy"]),
        (f"{RUN}\n{RUN}0", "left_out", ["--max_output_len 8.", "--max_output_len 80 (line 2)"]),
        (f"NCCL_DEBUG=INFO mpirun -H a,b -n 2 {RUN}", "left_out", ["mpirun -H"]),
        (f"NCCL_DEBUG=INFO {RUN}", "left_out", ["NCCL_DEBUG"]),
        (f"#SBATCH -N 2\n{BUILD}", "left_out", ["#SBATCH", "launch.sbatch"]),
        (f"mpirun -n 2 {BUILD}", "left_out", ["mpirun -n 2", "ranks"]),
        ("vllm serve a/b --grpc", "left_out", ["--grpc", "API key"]),
        ("vllm serve a/b --device-ids 3", "left_out", ["--device-ids", "launch.devices"]),
        ("trtllm-serve a/b --config more.yaml", "unknown", ["--config", "more.yaml"]),
        (f"source a.sh\npython run.py --epochs 3\n{BUILD}", "left_out", ["source a.sh (line 1)", "run.py (line 2)"]),
        (f"later() {{ {RUN}; }}\n{BUILD}", "left_out", ["later"]),
        (f"cd examples\n{CONVERT}", "unknown", ["(line 1)", "model.source"]),
    ],
)
def test_nothing_is_dropped_in_silence(imported, script, kind, facts):
    assert on_one_line(imported(script).err, facts)
    assert in_one_note(getattr(report(), kind), facts)


def test_an_unknown_value_is_said_and_neither_guessed_nor_checked(imported):
    outcome = imported(
        "touch ran",
        f"for TP in 1 2; do {CONVERT} --tp_size $TP; done",
        f"{BUILD} --max_batch_size $(touch ran) $MORE",
        f"mpirun -n 8 {RUN} --num_beams 2",
    )
    assert not Path("ran").exists()
    assert undecided(outcome) == ["parallel.tp", "limits.max_batch_size"]
    assert in_one_note(report().unknown, ["--tp_size (line 2)", "$TP", "loop"])
    assert in_one_note(report().unknown, ["trtllm-build (line 3)", "$MORE"])
    assert report().mismatches == []


@pytest.mark.parametrize(
    "script",
    [
        "export HF_TOKEN=SECRET\nHF_TOKEN=SECRET vllm serve a/b --api-key SECRET SECRET2 --hf_token=SECRET",
        "vllm serve --api-key -SECRET --hf-tok SECRET --model a/b SECRET",
        "python llama.py --hub-token SECRET a/b out",
        "docker run -e HF_TOKEN=SECRET vllm/vllm-openai --model a/b\nhf auth login --token SECRET",
        "MY_KEY=SECRET; vllm serve a/b --served-model-name $MY_KEY --revision ${GIT_TOKEN:-SECRET}",
        "vllm serve https://me:SECRET@example.org/m --port hf_SECRETabcdefghijklmnopqrstuvwxyz0123",
        "vllm serve $(curl -H 'Authorization: SECRET' x)\nhf_SECRETabcdefghijklmnopqrstuvwxyz0123",
    ],
)
def test_no_secret_is_printed(imported, script):
    outcome = imported(script)
    assert "SECRET" not in outcome.out + outcome.err


@pytest.mark.parametrize("text", ["${x}", "no", "1.10", "null", "a: b # c", "It's\n  你好\\", "\x1b[2J", "007"])
def test_text_stays_text(imported, text):
    word = shlex.quote(text)
    outcome = imported(f"python build.py --model_dir {word}", f"{RUN} --input_text {word} --stop_words {word} ~")
    assert "\x1b" not in outcome.out + outcome.err
    expected = {"model.source": text, "prompts.text": text, "generation.stop": (text, "~")}
    assert settings(*expected) == expected


def test_every_way_of_giving_the_commands_gives_the_same(cli):
    words = ["trtllm-build", "--max_batch_size=8", "&&", "python", "run.py", "--input_text", "a=$b 'c'"]
    text = "trtllm-build \\\n --max_batch_size=8 # why\npython run.py --input_text \"a=\\$b 'c'\"\n"
    recipe = cli("import", *words).out
    assert "a=$b 'c'" in recipe
    Path("a=1 b.sh").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    Path("wide.sh").write_text(text, encoding="utf-16")
    Path("b.sh").write_text(text.replace("8", "$B"))
    ways = [["--", *words], ["K=a b", *words], [text], ["a=1 b.sh"], ["wide.sh"], ["B=8", "b.sh"], text.split("# why")]
    assert [cli("import", *way).out for way in ways] == [recipe] * len(ways)
    assert command("import", input=text).out == recipe


@pytest.mark.parametrize(
    ("words", "facts"),
    [
        (["import", "absent.sh"], ["absent.sh", "No such file"]),
        (["import", "."], ["Is a directory"]),
        (["import", "large.sh"], ["large.sh", "256 KiB"]),
        (["import", "latin.sh"], ["latin.sh", "line 1", "UTF-8"]),
        (["import", "latin.sh", "--json"], ["flags", "pipeline import"]),
        (["import", "python train.py --lr 1"], ["convert_checkpoint.py", "vllm serve", "train.py"]),
        (["parallel=tp2", "import"], ["import", "first"]),
    ],
)
def test_bad_input_is_refused(refused, words, facts):
    Path("large.sh").write_text("#" * 300_000)
    Path("latin.sh").write_bytes("# café\ntrtllm-build".encode("latin-1"))
    sentence = only_problem(refused(*words)).sentence()
    assert all(fact in sentence for fact in facts)


@pytest.mark.parametrize("case", REPORTS)
def test_each_flag_of_a_report_has_a_hint(refusal, case):
    for line in REPORTS[case][0].splitlines():
        said = refusal("plan", *line[line.index(" -") :].split())
        assert "--help" not in said
        for override in re.findall(HINT, said):
            compose([override])


def test_a_hint_is_the_override_to_type(refusal):
    said = refusal("--tensor_parallelism", "2", "--use_gemm_plugin", "float16", "--trust-remote-code")
    hinted = ["parallel.tp=2", "backend.options.gemm_plugin=auto", "model.trust_remote_code=true"]
    assert re.findall(HINT, said) == hinted


def test_the_example_in_the_docs(imported):
    page = (ROOT / "docs/reference/import.md").read_text(encoding="utf-8")
    script, shown = re.search(r"\$ cat build.sh\n(.*?)\$ pipeline import build.sh\n(.*?)```", page, re.DOTALL).groups()
    outcome = imported(script)
    assert outcome.out + outcome.err == shown
