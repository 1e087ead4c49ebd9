"""Every fault on every long stage, here and on a Slurm of two nodes that see files late.

Each fault runs once by default, the rest exhaustively. It strikes while a worker is held in the
middle of a task, after the stage's first commit.
"""

import re
import resource
import signal

import pytest

import dkt
from tests.conftest import require
from tests.faults.harness import is_alive, kill, wait_until
from tests.faults.jobs import STAGES, Job, open_store, write_backbone

USUAL = "features", "training", "parsing", "mining"


def on(*stages, places=("here", "slurm"), quick=None):
    """Run a test on the `stages`, or the usual ones, in each place. CI runs the case `quick`."""
    names = [f"{stage}-{place}" for stage in stages or USUAL for place in places]
    cases = [pytest.param(n, marks=() if n == quick else pytest.mark.exhaustive) for n in names]
    return pytest.mark.parametrize("job", cases, indirect=True)


@pytest.fixture
def job(request, inputs):
    stage, place = request.param.split("-")
    if stage == "neural":
        request.getfixturevalue("hf")
        write_backbone(inputs / "backbone")
    return Job(stage, inputs, request.getfixturevalue("slurm") if place == "slurm" else None)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def delete(path):
    path.write_bytes(b"")  # or a host that had it open would go on reading it
    path.unlink()


def interrupted(job, root):
    """Return a run whose driver was killed in the middle of the stage."""
    with job.start(root, hold=True) as run:
        run.held()
        others = run.processes
        run.process.kill()
        wait_until(lambda: not any(map(is_alive, others)), "the orphans' end")
        return run.finish(-signal.SIGKILL)


@on(quick="training-here")
def test_a_worker_is_killed(job, root):
    with job.start(root, hold=True) as run:
        kill(run.held()[:1])
        run.release()
        job.check(run.finish())


@on(*STAGES, places=["slurm"], quick="training-slurm")
def test_a_node_is_lost(job, root, slurm, monkeypatch):
    require(slurm.has_hosts, "needs network namespaces")
    if job.name == "training":  # the others take Dask's 30 seconds to notice
        monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP", "11s")
    with job.start(root, hold=True) as run:
        worker = run.held()[0]
        slurm.do("crash", slurm.node_of(worker))
        assert not is_alive(worker)
        run.release()
        job.check(run.finish())
    assert not slurm.jobs()


@on(places=["slurm"], quick="parsing-slurm")
def test_a_slurm_job_is_cancelled(job, root, slurm):
    with job.start(root, hold=True) as run:
        worker = run.held()[0]
        cancelled = slurm.job_of(worker)
        slurm.call("scancel", cancelled)
        run.until(lambda: not is_alive(worker), "the job ended")
        run.until(lambda: len(set(slurm.jobs()) - {cancelled}) == 2, "the job was replaced")
        run.release()
        job.check(run.finish())
    assert not slurm.jobs()


@on(places=["slurm"])
def test_all_workers_are_gone_for_a_while(job, root, slurm):
    with job.start(root, hold=True) as run:
        run.held()
        slurm.call("scontrol", "update", "PartitionName=debug", "State=DOWN")
        slurm.call("scancel", *slurm.jobs())
        run.until(lambda: "Waiting for a worker" in run.stderr, "the command waited")
        run.release()
        slurm.call("scontrol", "update", "PartitionName=debug", "State=UP")
        job.check(run.finish())


@on(*STAGES, quick="mining-here")
def test_the_driver_is_killed(job, root):
    job.check(interrupted(job, root), job.complete(root))


@on(quick="features-here")
def test_the_disk_fills(job, root):
    with job.start(root, hold=True) as run:
        run.held()
        for process in run.processes:
            process.rlimit(resource.RLIMIT_FSIZE, (0, 0))  # every write to a file now fails
        run.release()
        assert re.search("error: .*no room.*run the command again", run.finish(2).stderr)
    assert not list(root.rglob("*.partial"))
    job.check(run, job.complete(root))


@on()
@pytest.mark.parametrize("damage", [flip_a_bit, delete])
def test_a_finished_part_is_damaged(job, root, damage):
    first = interrupted(job, root)
    damage(root / first.commits[-1])
    job.check(first, job.complete(root), again=first.commits[-1:])


@on("features", quick="features-here")
@pytest.mark.parametrize("damage", [flip_a_bit, pytest.param(delete, marks=pytest.mark.exhaustive)])
def test_a_chunk_of_a_finished_store_is_damaged(job, root, damage):
    first = job.complete(root)
    damage(root / "out" / "features" / "c" / "1" / "0")
    second = job.complete(root)
    assert len(second.commits) == 1
    job.check(first, second, again=second.commits)


@on("training")
@pytest.mark.parametrize("damage", [flip_a_bit, delete])
def test_a_chunk_is_damaged_during_training(job, root, damage):
    with job.start(root, hold=True) as first:
        first.held()
        damage(root / "out.work" / "features.zarr" / "features" / "c" / "1" / "0")
        first.release()
        assert re.search("error: .*features.zarr.*again", first.finish(2).stderr)
    second = job.complete(root)
    (chunk,) = [part for part in second.commits if "features.zarr" in part]
    job.check(first, second, again=[chunk])


@on(quick="parsing-here")
def test_a_second_run_starts_on_the_same_output(job, root):
    with job.start(root, hold=True) as run:
        run.held()
        second = job.complete(root, status=2)
        assert f"Another run (process {run.process.pid} " in second.stderr
        run.release()
        job.check(second, run.finish())


@on(quick="parsing-here")
def test_a_finished_command_does_nothing_again(job, root):
    job.check(job.complete(root), job.complete(root))


@on("features")
def test_an_image_crashes_feature_extraction(job, root):
    run = job.complete(root, poison="cat/17.png")
    assert re.search(r"Left out \S*cat/17\.png, which crashes its worker", run.stderr)
    store, expected = open_store(root / "out"), open_store(job.undisturbed.root / "out")
    good = store["good"].values
    assert store["name"].values[~good].tolist() == ["cat/17.png"]
    assert (store["features"].values[good] == expected["features"].values[good]).all()


def crashed(job, root, poison):
    run = job.complete(root, poison=poison)
    assert re.findall(r"Left out \S*?([\w-]+\.png), which crashes", run.stderr) == [poison]
    assert run.stderr.count("one by one") == 1
    return root / "out"


def boxes_by_picture(store):
    found = dkt.read_boxes(store)
    groups = found.boxes.groupby("picture")[["x1", "y1", "x2", "y2", "score"]]
    return {(found.pictures[i].name, found.pictures[i].frame): g.values.tolist() for i, g in groups}


@on("parsing", quick="parsing-here")
def test_a_photo_that_crashes_a_mentor_costs_only_its_own_boxes(job, root):
    expected = boxes_by_picture(job.undisturbed.root / "out")
    del expected["pool-7.png", None]
    assert boxes_by_picture(crashed(job, root, "pool-7.png")) == expected


@on("mining")
def test_a_detector_is_trained_without_a_photo_that_crashes(job, root, inputs):
    model = crashed(job, root, "labelled-7.png")
    found = dkt.predict_boxes(model, inputs / "pool", root / "found")
    table = dkt.evaluate_detections(found, inputs / "pool" / "boxes.csv", classes="ring")
    assert table.query("metric == 'ap50'")["value"].min() > 80
