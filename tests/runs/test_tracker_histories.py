"""Two jobs save, die, roll back and resume in a run with Megatron's trackers, against a plain model of it.

The first job has a local tier, and the second has none. tests/run has the model of a run without trackers.

For a long run: RUN_HISTORIES=2000 pytest tests/runs/test_tracker_histories.py -s --timeout 0
"""

import collections
import contextlib
import functools
import itertools
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from megatron.core import dist_checkpointing

from megatron_plugin import DamagedCheckpointError
from megatron_plugin.format.lineage import LINEAGE_FILE
from megatron_plugin.format.trackers import STATE_TRACKER
from megatron_plugin.local.manifest import MANIFEST
from tests.support import faults
from tests.support.checkpoints import read_index
from tests.support.cuts import Kill, Outcome
from tests.support.histories import play
from tests.support.trainer import Trainer

EVENTS = ["kills", "fallbacks", "rollbacks", "deletions", "refused resumes", "local resumes"]
seen = collections.Counter()


@dataclass(eq=False)
class Save:
    step: int
    version: int
    parent: "Save | None"
    recorded: bool = True  # False if its job died between its commit and the note of its parent
    damaged: bool = False
    damage_shows: bool = False  # in its structure, or a resume has met it


@dataclass
class Job:
    trainer: Trainer
    last: Save | None  # on shared storage
    step: int
    abandoned: Save | None = None  # what the trackers named when it loaded another
    has_taken_over: bool = False


class Jobs:
    def __init__(self, keep):
        self.keep = keep
        self.root = Path(tempfile.mkdtemp())
        self.directory = self.root / "run"
        self.on_disk: dict[int, Save] = {}
        self.tracked: Save | None = None
        self.on_nodes: list[Save] = []  # those that a resume may take; `parent` is the shared one
        self.rollback: tuple[Save, Save] | None = None  # from what, to what, if that began the nodes' line
        self.tiers = []
        self.jobs: list[Job | None] = [None, None]
        self.versions = itertools.count(1)
        seen["histories"] += 1

    def close(self):
        for tier in self.tiers:
            tier.nodes.close()
            tier._space.wait()
        shutil.rmtree(self.root)

    def trainer(self, job):
        trainer = Trainer(
            self.directory, keep=self.keep, local_interval=1, local_dir=None if job else self.root / "node"
        )
        self.tiers += filter(None, [trainer.tier])
        return trainer

    def dying_after(self, operations, method, save, asynchronous):
        """Returns the names that files were renamed to, and whether the job was killed."""
        action = functools.partial(method, save.step, save.version, asynchronous=asynchronous)
        outcome = Outcome(self.root, action, None if operations is None else Kill(operations))
        return outcome.renamed, outcome.was_killed

    def local_path(self, save):
        return Path(self.tiers[-1].nodes.root.path) / self.path(save.step).name

    def path(self, step):
        return self.directory / f"iter_{step:07d}"

    def line(self, save):
        """What is left of it, and the step below which it goes by number, if it does."""
        left = []
        while save:
            left += [save] * (self.on_disk.get(save.step) is save)
            if not save.recorded:
                return left, save.step
            save = save.parent
        return left, 0

    def start(self, saves):
        self.restart(0)
        for _ in range(saves):
            self.save(0, 1, False, None)

    def restart(self, job):
        trainer = self.trainer(job)
        line, by_number = self.line(self.tracked)
        expected = next((save for save in line if not save.damaged), None)
        tried = line[: line.index(expected) + 1] if expected else line
        local = [save for save in self.on_nodes if not (job or save.damaged)]
        bases = [self.tracked, *tried]
        if self.rollback and self.rollback[0] is self.tracked:
            bases.append(self.rollback[1])
        due = [save for save in local if save.parent in bases]
        try:
            version = trainer.resume()
            if taken := next((save for save in local if save.version == version), None):
                # One whose parent has been removed may count as continuing what is left of that line.
                continues_line = any(save in tried for save in self.line(taken.parent)[0][:1])
                assert taken is due[-1] if due else continues_line or taken.parent.step < by_number
                self.on_nodes, self.jobs[job] = (
                    [taken],
                    Job(trainer, taken.parent, taken.step, has_taken_over=True),
                )
                self.note_damage(
                    itertools.takewhile(lambda save: save is not taken.parent, tried), taken.parent
                )
                seen["local resumes"] += 1
                return
        except DamagedCheckpointError:
            assert self.tracked and not expected and not due
            loaded, self.jobs[job] = None, None
            seen["refused resumes"] += 1
        else:
            loaded = next((save for save in self.on_disk.values() if save.version == version), None)
            assert bool(loaded) == bool(self.tracked) and not (loaded and loaded.damaged)
            assert loaded is expected or (not expected and loaded.step < by_number)
            assert loaded is self.tracked or trainer.alerts
            assert not due or (loaded and loaded.step < by_number)
            self.go_on_from(job, trainer, loaded)
            seen["resumes" if loaded is self.tracked else "fallbacks"] += 1
        self.note_damage(tried)

    def note_damage(self, tried, base=None):
        for save in tried if base is None or base is not self.tracked else ():
            save.damage_shows |= save.damaged

    def go_on_from(self, job, trainer, save):
        self.jobs[job] = Job(
            trainer, save, save.step if save else 0, None if save is self.tracked else self.tracked
        )

    def train_a_step(self, job):
        """Only now does a job that has not resumed from a local step make those void."""
        if job.trainer.tier and not job.has_taken_over:
            job.trainer.tier.take_over()
            job.has_taken_over, self.on_nodes = True, []
            self.rollback = job.abandoned and (job.abandoned, job.last)

    def save_locally(self, asynchronous, dies, restarts):
        job = self.jobs[0]
        self.train_a_step(job)
        save = Save(job.step + 1, next(self.versions), job.last)
        renamed, killed = self.dying_after(dies, job.trainer.save_locally, save, asynchronous)
        # One that a shared save has passed gives up its room first.
        previous, job.step = [last for last in self.on_nodes[-1:] if last.parent is job.last], save.step
        self.on_nodes += [save] * (MANIFEST in renamed)
        self.on_nodes = [save for save in self.on_nodes if (self.local_path(save) / MANIFEST).exists()]
        assert self.on_nodes == [save] or (
            (killed and {*previous, save} & set(self.on_nodes)) or not previous
        )
        self.jobs[0] = None if killed else job
        seen["local kills" if killed else "local saves"] += 1
        if restarts:
            self.restart(0)

    def damage_locally(self):
        os.truncate(next(self.local_path(self.on_nodes[-1]).glob("*.distcp")), 100)
        self.on_nodes[-1].damaged = True

    def roll_back(self, job, step):
        save = self.on_disk[step]
        trainer = self.trainer(job)
        if save.damaged:
            with pytest.raises(DamagedCheckpointError, match="by name"):
                trainer.resume(save.step)
            save.damage_shows = True
        else:
            assert trainer.resume(save.step) == save.version
            self.go_on_from(job, trainer, save)
            seen["rollbacks"] += 1

    def damage(self, step, how):
        save = self.on_disk[step]
        if how == "remove":
            shutil.rmtree(self.path(self.on_disk.pop(save.step).step))
        elif not save.damaged:
            ((_, chunk),) = read_index(self.path(save.step)).tensors["big"].chunks.items()
            file = self.path(save.step) / chunk.extent.file
            if how == "flip":
                faults.flip_bit(file, chunk.extent.offset + chunk.extent.length // 2)
            else:
                os.truncate(file, 100) if how == "truncate" else (self.path(save.step) / ".metadata").unlink()
            save.damaged, save.damage_shows = True, how != "flip"
        seen["damages"] += 1

    def train(self, index, strides, asynchronous):
        for stride in strides:
            self.save(index, stride, asynchronous, None)

    def save(self, index, stride, asynchronous, dies):
        index = index if self.jobs[index] else 1 - index
        job = self.jobs[index]
        self.train_a_step(job)
        save = Save(job.step + stride, next(self.versions), job.last)
        renamed, killed = self.dying_after(dies, job.trainer.save, save, asynchronous)
        seen["kills" if killed else "saves"] += 1
        job.last, job.step, self.jobs[index] = save, save.step, None if killed else job

        if self.stock_finds(save.step) == save.version:
            self.on_disk[save.step], save.recorded = save, LINEAGE_FILE in renamed
            if STATE_TRACKER in renamed or (self.tracked and self.tracked.step == save.step):
                self.tracked = save
        assert killed or self.tracked is save
        if self.tracked:
            assert torch.load(self.directory / STATE_TRACKER)["step"] == self.tracked.step
        self.check_retention(save, killed)

    def stock_finds(self, step):
        with contextlib.suppress(Exception):
            assert (self.path(step) / ".metadata").exists()
            return dist_checkpointing.load_common_state_dict(str(self.path(step)))["version"]

    def check_retention(self, newest, killed):
        line, by_number = self.line(newest)
        countable = [save for save in line if not save.damage_shows]
        for step, save in list(self.on_disk.items()):
            if (self.path(step) / ".metadata").exists() or (save.damaged and self.path(step).exists()):
                assert save.damaged or self.stock_finds(step) == save.version
                assert killed or not self.keep or save not in countable[self.keep :]
                continue
            assert self.keep and self.tracked is newest, "only retention deletes, and only after a commit"
            assert save not in countable[: self.keep], "a resume would need it"
            assert save in line or step < by_number or (save.damaged and not save.recorded), "another line's"
            del self.on_disk[step]
            seen["deletions"] += 1


def test_a_local_step_is_resumed_when_all_of_its_shared_line_is_gone_or_damaged(one_rank):
    run = Jobs(keep=2)
    try:
        run.start(saves=3)
        run.damage(2, "truncate")
        run.damage(3, "remove")
        run.save_locally(asynchronous=False, dies=None, restarts=True)
        run.save_locally(asynchronous=False, dies=None, restarts=False)
        run.train(index=0, strides=[2], asynchronous=False)
        run.damage(7, "truncate")
        run.restart(0)
        assert run.jobs[0].step == 5
    finally:
        run.close()
        seen.clear()


@pytest.mark.parametrize("steps", [1, 3], ids=["behind what was left", "ahead of it"])
def test_a_crash_after_a_rollback_resumes_the_new_line_until_another_job_saves(one_rank, steps):
    run = Jobs(keep=None)
    try:
        run.start(saves=3)
        run.roll_back(0, 1)
        for _ in range(steps):
            run.save_locally(asynchronous=False, dies=None, restarts=True)
        assert run.jobs[0].step == 1 + steps and "rolled back" in run.jobs[0].trainer.alerts[0].text
        run.restart(1)
        run.train(index=1, strides=[2], asynchronous=False)
        run.restart(0)
        assert run.jobs[0].step == 5
    finally:
        run.close()
        seen.clear()


def next_event(jobs, chance):
    pick, index, steps = chance.choice, chance.randrange(2), sorted(jobs.on_disk)
    asynchronous, events = pick([False, True]), [("restart", index)] * 3
    if steps:
        how = pick(["flip", "truncate", "no metadata", "remove"])
        events += [("roll_back", index, pick(steps)), *[("damage", pick([steps[-1], pick(steps)]), how)] * 2]
    if any(jobs.jobs):
        events += [("train", index, chance.choices([1, 2], k=pick([1, 2, 3])), asynchronous)] * 2
        events += [("save", index, pick([1, 2]), asynchronous, chance.randrange(70))] * 2
    if jobs.jobs[0]:
        events += [
            ("save_locally", asynchronous, pick([None, chance.randrange(30)]), pick([False, True]))
        ] * 2
    if jobs.on_nodes:
        events += [("damage_locally",)]
    return pick(events)


def test_a_resume_takes_the_newest_whole_checkpoint_of_its_line_and_retention_spares_it(one_rank):
    play(Jobs, next_event, histories=15)
    print(dict(seen))
    assert not [event for event in EVENTS if not seen[event]]
