import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from dkt.core.errors import InputError
from dkt.runtime.cluster_file import read_cluster_file, walltime_seconds
from dkt.runtime.workers import Resources

DEPLOY = Path(__file__).parents[2] / "deploy"
PLAIN = "jobqueue:\n  slurm:\n    cores: 2\n    memory: 4GB\n"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(text, encoding="utf-8"):
    Path("cluster.yaml").write_bytes(text.encode(encoding))
    return read_cluster_file(Path("cluster.yaml"))


def script(file, config=Path("/shared/dask.yaml")):
    return file.job("job0", "tls://127.0.0.1:8786", config).job_script()


@pytest.mark.parametrize(
    ("kind", "directives"),
    [
        ("slurm", ["#SBATCH --cpus-per-task=8", "#SBATCH --mem=30G", "#SBATCH -t 04:00:00"]),
        ("pbs", ["#PBS -l select=1:ncpus=8:mem=30GB", "#PBS -l walltime=04:00:00"]),
        ("sge", ["#$ -pe smp 8", "#$ -l m_mem_free=4G", "#$ -l h_rt=04:00:00"]),
        ("lsf", ["#BSUB -n 8", "#BSUB -M 32000", "#BSUB -W 04:00"]),
        ("htcondor", ["MY.DaskWorkerCores = 8", "MY.DaskWorkerMemory = 32000000000"]),
    ],
)
def test_job_scripts_of_the_shipped_files(kind, directives):
    file = read_cluster_file(DEPLOY / f"{kind}.yaml")
    text = script(file)
    assert set(directives) <= set(text.splitlines())
    assert file.resources == Resources(32, 1, 4 * 10**9)
    assert 3.5 * 3600 < file.lifetime < 4 * 3600 - 120
    for words in (
        "export DASK_CONFIG=/shared/dask.yaml",
        "tls://127.0.0.1:8786 --name job0 --nthreads 1 --memory-limit 3.73GiB --nworkers 8",
        f"--dashboard-address 127.0.0.1:0 --lifetime {file.lifetime:g}s",
    ):
        assert words in text
    if kind != "htcondor":
        subprocess.run(["bash", "-n"], input=text, text=True, check=True)


def test_paths_stay_text_in_a_job_script(tmp_path):
    config = tmp_path / "it's $(touch x); `here`" / "keys" / "dask.yaml"
    text = script(read(PLAIN + "    python: printenv DASK_CONFIG; true"), config)
    unseen = subprocess.run(["bash"], input=text, text=True, capture_output=True)
    assert (unseen.returncode, unseen.stdout) == (1, "")
    assert f"cannot see {config.parent.parent}, " in unseen.stderr
    config.parent.mkdir(parents=True)
    config.touch()
    assert subprocess.check_output(["bash"], input=text, text=True) == f"{config}\n"
    with pytest.raises(InputError, match="plainer name"):
        script(read(PLAIN), Path("/a\n#SBATCH --exclusive"))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (f"{PLAIN}    walltime: 90".replace(" ", "\N{NO-BREAK SPACE}"), "utf-8"),
        ("slurm: {cores: 2, memory: 4 GB, walltime: 1:30:00, job_extra_directives: -q}", "utf-8"),
        ("SLURM:\r\n Cores: '2'\r\n memory: 4gb\r\n\r\n walltime: 90\r\n queue:\r\n", "utf-8-sig"),
        (PLAIN + "    walltime: 0-1:30  # café\n    jobs: {minimum: 0, maximum: 1}", "utf-16"),
    ],
)
def test_files_as_people_type_them(text, encoding):
    file = read(text, encoding)
    assert (file.resources, file.jobs) == (Resources(2, 1, 2 * 10**9), (1, 1))
    assert file.lifetime == 85 * 60
    assert f"{shlex.quote(sys.executable)} -m distributed" in script(file)


@pytest.mark.parametrize(
    ("kind", "walltime", "seconds"),
    [
        ("slurm", "30", 1800),
        ("slurm", "30:10", 1810),
        ("slurm", "2-3", 51 * 3600),
        ("pbs", "30", 30),
        ("sge", "1:00:05", 3605),
        ("lsf", "30", 1800),
        ("lsf", "2:30", 9000),
        ("oar", "2", 7200),
    ],
)
def test_time_limits(kind, walltime, seconds):
    assert walltime_seconds(kind, walltime) == seconds


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a cluster file"),
        ("slurm:\n\tcores: 2", "not a cluster file.*line 2"),
        ("cores: 2\nmemory: 4GB", "one section, named slurm.*has cores, memory"),
        ("slurm: {cores: 2}", "memory: 32GB"),
        ("slurm: {cores: 2, memory: 16}", "memory is 16.*unit"),
        ("slurm: {cores: two, memory: 4GB}", "cores is 'two'"),
        (PLAIN + "    wall-time: 10", "no option 'wall-time'. Its options are walltime"),
        (PLAIN + "    walltime: 2 hours", "walltime is '2 hours'"),
        (PLAIN + "    lifetime: 2 hours", "under the walltime"),
        (PLAIN + "    processes: 3", "more than the 2 cores"),
        (PLAIN + "    jobs: 0", "jobs is 0"),
        (PLAIN + "    jobs: {minimum: 3, maximum: 2}", "above their maximum"),
        (PLAIN + "    log-directory: my logs", "log-directory must have no spaces"),
        (PLAIN + "    security: false", "no option 'security'"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(InputError, match=f"cluster.yaml.*{message}"):
        read(text)


def test_ctrl_c_still_interrupts():
    code = """
import signal
from dkt.runtime.cluster_file import _job_type
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
_job_type("slurm")
print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True\n"


@pytest.mark.parametrize("account", ["0123", "0x1F", "1_000", "2024.10", "2024-01-31", "123"])
def test_a_name_that_looks_like_a_number_keeps_its_spelling(account):
    assert f"#SBATCH -A {account}\n" in script(read(f"{PLAIN}    account: {account}\n"))
