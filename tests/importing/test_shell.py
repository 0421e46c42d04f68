"""The shell that is followed on paper, against the real one."""

import os
import subprocess
from pathlib import Path

import pytest

from pipeline.importing.shell import unknown
from pipeline.importing.shell.interpreter import Shell
from tests.problems import only_problem, problems_of

SCRIPTS = {
    "quotes": r"""show a\ b 'c "d" $e' "f 'g' \" \$h \n" "" x''y $'i\tj\'' a#b "c $ d" --x=é你 # no""",
    "continued": "show --a \\\n  1 --b=\\\n2 `# why` \\\n  'c\\\nd' \"e\\\nf\"",
    "variables": 'A=1 B="x  y"; export C=$A/$B; show $A/$A/$A/d $B "$B" ${C}z "$C" pre$B$A; A+=2; E=; show $A $E "$E"',
    "defaults": 'E=; S=1; show ${U:-2} ${E:-3} "${E-4}" ${S:-5} ${S:+--s $S} ${E:+no} "${U:-"a b"}" ${U:-a b} '
    '${U:-${V:-$S}}; : "${N:=7}"; show $N ${S:?needed}',
    "edits": "M=org/Name.v1.bin; show ${M##*/} ${M#*.} ${M%.*} ${M%%.*} ${M,,} ${M^^} ${M#zzz}",
    "arrays": 'A=(--a "b c" # why\n d); A+=(e); N=(); show "${A[@]}" ${A[@]} "${A[*]}" ${A[1]} "${N[@]}" x"${A[@]}"',
    "arithmetic": "T=2; P=3; show $((T * P)) $(( ($T + 1) * 4 - 7 / 2 ))",
    "prefix": "A=1; A=2 show $A; show $A; A=3 B=$A bash -c 'show $A $B'",
    "lists": "show a && show b; true || show no; false && show no; false || show c; ! false && show d",
    "pipes": "show a 2>&1 | cat | tee log\nshow b > log --late 2>/dev/null c\nshow d &>> log < /dev/null &\nwait",
    "functions": 'A=1; f() { local A=$2; show "$@" $1 $A; shift; show "$*"; B=4; return; show no; }\n'
    'function g {\n f "x y" z\n}\ng; show $A $B',
    "subshells": "A=1; (A=2; show $A); { A=$A$A; }; show $A; X=$(show inner)\n((show a); show b)",
    "if": 'Q=int8; if [ "$Q" = int4 ]; then show a; elif [[ $Q == int* ]]; then show b; else show c; fi\n'
    'T=2; [ $T -gt 1 ] && R="-n $T"; if [ -z "$R" ]; then exit 1; fi; show $R; exit; show no',
    "case": "M=b2; case $M in\n a) T=1;;\n (x|b*) T=2 ;;\n *) T=3\nesac; show $T",
    "one pass": "for t in 2; do show $t; done",
    "documents": "A=1; export B=2; bash <<EOF\nC=3\nshow $A \\$B \\$C \\\n 'q'\nEOF\n"
    "bash <<-'E' | cat\n\tshow $B\n\tE\n"
    "cat > data <<X\nshow no\nX\ncat <<X > job.sh\nshow \\$1 $A\nX\nbash job.sh z\n"
    "cat <<X | sh\nshow p\nX\nbash <<< 'show h'",
    "exec": "exec 2>/dev/null; (exec show a; show no); A=1; A=2 & wait; exec show $A; show no",
    "source": "cat > a.env <<E\nA=1\nE\ncat >> a.env <<E\nB=2\nreturn\nB=3\nE\n"
    "A=0; set -a; source ./a.env; show $A; bash -c 'show ${B:-4}'",
    "allexport": "set -a; A=1; set +a; B=2; (set -a); C=3; set -a; "
    "bash -c 'D=4; show $A ${B:-no} ${C:-no}; bash -c \"show \\${D:-no}\"'",
    "eval": "C=\"show --t 'a b'\"; eval $C; $C; unset C; show $C end",
}


def commands(script):
    shell = Shell()
    shell.read(script)
    return [command.words for command in shell.commands]


@pytest.mark.parametrize("name", SCRIPTS)
def test_arguments_are_those_that_bash_passes(name):
    Path("show").write_text('#!/bin/sh\nprintf "%s\\037" "$@" >> shown; printf "\\036" >> shown\n')
    Path("show").chmod(0o755)
    subprocess.run(["bash", "-c", SCRIPTS[name]], env={"PATH": f"{Path.cwd()}:{os.defpath}"}, check=True, timeout=60)
    passed = [call.split("\x1f")[:-1] for call in Path("shown").read_text(encoding="utf-8").split("\x1e")[:-1]]
    assert [words[words.index("show") + 1 :] for words in commands(SCRIPTS[name]) if "show" in words] == passed


@pytest.mark.parametrize(
    ("script", "source", "reason"),
    [
        ("show $PATH", "$PATH", "not set"),
        ("T=$(nproc); show $T", "$(…)", "output"),
        ("show `nproc`", "$(…)", "output"),
        ("show ${²}", "$²", "not set"),
        ("show $((T * 2))", "$((…))", "cannot"),
        ("for T in 1 2; do show $T; done", "$T", "loop"),
        ("for T in {1..2}; do show $T; done", "$T", "loop"),
        ("for ((T = 0; T < 2; T++)); do show $T; done", "$T", "loop"),
        ("T=1; while true; do show $T; T=$((T * 2)); done", "$T", "loop"),
        ("T=1; if [ -d x ]; then T=2; fi; show $T", "$T", "condition"),
        ("T=1; grep -q a b && T=2; show $T", "$T", "condition"),
        ("T=1; case $1 in a) T=2;; esac; show $T", "$T", "condition"),
        ("T=1; read T; show $T", "$T", "read"),
        ("T=1; ((T++)); show $T", "$T", "runs"),
        ("f() { show $2; }; f $ARGS", "$ARGS", "not set"),
        ("export T=1; docker run image bash -c 'show $T'", "$T", "not set"),
        ("show <model dir>", "<model dir>", "placeholder"),
        ("show a\u00a0b", "U+00A0", "retype"),
        ("T=ab; " + "T=$T$T; " * 60 + "show $T", "$T", "100,000"),
    ],
    ids=lambda value: value[:40],
)
def test_what_only_a_run_would_tell_is_not_guessed(script, source, reason):
    why = unknown.reason(commands(script)[-1][-1])
    assert why.startswith(f"{source} ")
    assert reason in why


def test_a_branch_that_exits_decides_nothing():
    assert commands("case $1 in a) T=2;; *) T=3; exit 1;; esac; [ -d x ] || exit; show $T") == [["show", "2"]]


@pytest.mark.parametrize(
    ("script", "place", "fact"),
    [
        ("a\nb 'c\nd", "line 2", "quote"),
        ('a\nb "c\nd', "line 2", "quote"),
        ("a\nif b; then\nc", "line 2", "`if`"),
        ("a\nb <<EOF\nc", "line 2", "here-document"),
        ("a\ndone", "line 2", "`done`"),
        ("import os\nprint(os.sep)", "line 2", "`(`"),
        ("a &&", "line 1", "ends"),
        ("f() { f; }; f", "script", "deeply"),
        ("".join(f"f{n}() {{ f{n + 1}; f{n + 1}; }}\n" for n in range(40)) + "f0", "script", "20,000"),
    ],
    ids=lambda value: value[:40],
)
def test_what_cannot_be_followed_is_refused(script, place, fact):
    cause = only_problem(problems_of(commands, script)).cause
    assert place in cause
    assert fact in cause
