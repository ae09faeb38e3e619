"""Installing the commands, and submitting scripts."""

import os

from tests.support import moorage

SCRIPT = """#!/bin/bash

# A comment does not end the directives.
#SBATCH -J "two words" --time=1-2  # nor does this one
#SBATCH --mem-per-cpu 100 -c 2
##SBATCH --gres=gpu:4
#SBATCH -p b
#SBATCH -o logs/%x-%j.out
echo "$1|$SLURM_JOB_ID|$SLURM_JOB_PARTITION|$SLURM_CPUS_PER_TASK|$SLURM_MEM_PER_NODE|${SLURM_NTASKS-unset}|$(module)"
#SBATCH --gres=gpu:4
echo error >&2
exit 3
"""


def test_installing_replaces_only_our_own_commands(tmp_path):
    assert [moorage("slurm", "--install", tmp_path).returncode for _ in range(2)] == [0, 0]
    (tmp_path / "sinfo").write_text("Slurm's own")
    assert "sinfo exists and is not Moorage's" in moorage("slurm", "--install", tmp_path).stderr
    assert (tmp_path / "sinfo").read_text() == "Slurm's own"


def test_a_copy_of_the_script_runs_and_the_command_line_beats_variables_and_those_directives(slurm, box):
    (slurm.folder / "job.sh").write_bytes(SCRIPT.replace("\n", "\r\n").encode())
    env = {"SBATCH_TIMELIMIT": "7", "SBATCH_MEM_PER_NODE": "1G", "BASH_FUNC_module%%": "() { echo loaded; }"}
    said = slurm("sbatch", "--hold", "--mem=2G", "job.sh", "--an argument", env=env)
    (slurm.folder / "job.sh").unlink()
    job = int(said.removeprefix("Submitted batch job "))
    assert slurm("squeue", "-ho", "%j|%P|%l|%m|%C|%R") == "two words|b|7:00|2G|2|(JobHeldUser)\n"
    slurm("scontrol", "release", job)
    box.client.wait(job)
    assert slurm.text(f"logs/two words-{job}.out") == f"--an argument|{job}|b|2|2048|unset|loaded\nerror\n"
    assert slurm("sacct", "-j", job) == (
        "JobID           JobName  Partition    Account  AllocCPUS      State ExitCode \n"
        "------------ ---------- ---------- ---------- ---------- ---------- -------- \n"
        f"{job:<12}  two words          b                     2     FAILED      3:0 \n"
    )


def test_a_bad_script_is_refused_with_its_line(slurm, box):
    assert "sbatch, line 3: Moorage does not support --constraint" in slurm.refusal(
        "sbatch", input="#!/bin/sh\n\n#SBATCH -C a100\ntrue"
    )
    assert "must start with #!" in slurm.refusal("sbatch", input="true")
    assert "--ignore-pbs" in slurm.refusal("sbatch", input="#!/bin/sh\n#PBS -l ngpus=1\ntrue")
    assert "aftercorr" in slurm.refusal("sbatch", "-d", "aftercorr:1", "--wrap=true")
    assert not box.client.jobs(unfinished=True).jobs


def test_each_task_of_an_array_has_its_own_id_and_file_and_passes_neither_on(slurm, box):
    body = """
    echo $(printenv SLURM_ARRAY_JOB_ID SLURM_ARRAY_TASK_{ID,COUNT,MAX,STEP} SLURM_JOB_ID)
    [ $SLURM_ARRAY_TASK_ID = 1 ] || sbatch -QW -o inner --wrap 'echo ${SLURM_ARRAY_TASK_ID-none}'
    [ $SLURM_ARRAY_TASK_ID = 5 ] || moorage run sh -c 'echo ${SLURM_JOB_ID-none}' >plain
    """
    job = slurm.submit(body, "--wait", "--array=1-6:4%1", "-o", "%j.out")
    first, second = (slurm.text(f"{job}_{index}.out").split() for index in (1, 5))
    assert (first[:5], second[:5]) == ([str(job), "1", "2", "5", "4"], [str(job), "5", "2", "5", "4"])
    assert slurm("sacct", "-nPo", "jobid,state", "-j", int(second[5])) == f"{job}_5|COMPLETED\n"
    assert slurm.text("inner") == slurm.text("plain") == "none\n"


def test_export_dependencies_and_the_whole_machine(slurm, box):
    first = slurm.submit("exit 4", "--hold", "--exclusive", "-Jsame")
    after = slurm.submit(
        "echo $A,$B,$C; command -v srun",
        f"-dafternotok:{first},singleton",
        "-Jsame",
        "--export=A,C=c",
        env={"A": "a", "B": "b"},
    )
    assert slurm("squeue", "-ho", "%C %b %r") == "8 gres:gpu:4 JobHeldUser\n1 N/A Dependency\n"
    box.client.release(first)
    assert box.client.wait(after).state == "completed"
    assert slurm.text(f"slurm-{after}.out") == f"a,,c\n{box.folder}/slurm commands/srun\n"
    assert slurm.run("sbatch", "--wait", "--wrap", "exit 4").returncode == 4


def test_names_paths_and_comments_stay_text(slurm, box):
    text = "../$(touch run)`touch run`'\"%j|a,b=c\n\x1b[2J{}"
    directory = slurm.folder / text.replace("../", "")
    directory.mkdir()
    body = 'srun -o step-%x printenv SLURM_JOB_NAME; printf %s "$SLURM_JOB_NAME"'
    job = slurm.submit(body, "-W", "-J", text, "--comment", text, "-A", text, "-D", directory, "-o", "%x")
    safe = text.replace("/", "_")
    assert {name: (directory / name).read_text() for name in os.listdir(directory)} == {  # noqa: PTH208
        safe: text,
        f"step-{safe}": f"{text}\n",
    }
    shown = text.replace("\n", "\\n").replace("\x1b", "\\x1b").replace("|", "\\x7c")
    expected = f"{shown}|{shown}|{shown}|{slurm.folder}/{shown[3:]}\n"
    assert slurm("squeue", "-tall", f"-j{job}", "-ho", "%j|%k|%a|%Z") == expected
    assert slurm("sacct", "--name", text, "-nPo", "JobName,Comment,Account,WorkDir") == expected
    [line] = slurm("scontrol", "-o", "show", "job", job).splitlines()
    assert line.isprintable()
    assert "b=c" not in line
