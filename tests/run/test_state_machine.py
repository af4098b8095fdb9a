"""Jobs save, die, roll back and resume through the public `Run`, against a plain model of their directory.

Job 0 has a local tier, job 1 has none, and a neighbour with a run of its own shares job 0's node.
Where the model accepts several answers, docs/resuming.md#which-step-a-resume-takes states the rule.

For a long run: RUN_HISTORIES=2000 pytest tests/run/test_state_machine.py -s --timeout 0
"""

import collections
import contextlib
import itertools
import json
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from megatron_plugin import DamagedCheckpointError, Run
from megatron_plugin.timing.reporter import reporter
from tests.run import loops
from tests.support import faults
from tests.support.cuts import Interrupt, Kill, Outcome
from tests.support.histories import play

LINEAGE, MANIFEST, LOCAL_MANIFEST = "fast_ckpt_lineage.json", "fast_ckpt_step.json", "fast_ckpt_manifest.json"
LOCAL_INTERVAL = 2
# Both reach a little past the end of a save.
MOST_OPERATIONS, MOST_LINES = 70, 6000
DAMAGES = ["flip", "truncate", "no metadata", "no notes", "remove"]
EVENTS = ["kills", "interrupts", "local kills", "fallbacks", "refused resumes", "rollbacks", "deletions"]
EVENTS += ["local resumes", "local resumes after a rollback", "looks", "neighbours", "kills in the last save"]
seen = collections.Counter()


@dataclass(eq=False)
class Save:
    step: int
    version: int
    parent: "Save | None"  # on shared storage
    path: Path | None = None
    recorded: bool = True  # False if it was cut short between its commit and the note in the lineage
    damaged: bool = False
    damage_shows: bool = False  # in its structure, or a resume has met it

    @property
    def order(self):
        return self.step, self.path.name


@dataclass
class Job:
    run: Run
    last: Save | None  # on shared storage
    step: int
    passed_over: Save | None = None  # the run's newest, if it loaded another
    local: Save | None = None  # the local step that it resumed from
    has_trained: bool = False


class Jobs:
    def __init__(self, keep):
        self.keep = keep
        self.root, self.logs = Path(tempfile.mkdtemp()), Path(tempfile.mkdtemp())
        self.directory, self.node = self.root / "run", self.root / "node"
        self.on_disk: list[Save] = []
        self.head: Save | None = None  # the last that was recorded
        self.unrecorded: list[Save] = []  # since then
        self.on_node: list[Save] = []
        self.rollback: tuple[Save, Save] | None = None  # from what, to what, if that began the node's steps
        self.jobs: list[Job | None] = [None, None]
        self.neighbours_step = 0
        self.versions, self.runs = itertools.count(1), contextlib.ExitStack()
        seen["histories"] += 1

    def close(self):
        self.runs.close()
        reporter.flush()
        shutil.rmtree(self.root)
        shutil.rmtree(self.logs)

    def open(self, index, directory=None, **more):
        self.log = self.logs / f"{next(self.versions)}.jsonl"
        tier = {} if index else {"local_dir": self.node, "local_interval": LOCAL_INTERVAL}
        run = Run(directory or self.directory, keep=self.keep, log_file=self.log, **tier, **more)
        return self.runs.enter_context(run)

    def alerts(self):
        """Those of the job that was opened last."""
        reporter.flush()
        records = map(json.loads, self.log.read_text().splitlines() if self.log.exists() else [])
        return [record["text"] for record in records if record["event"] == "alert"]

    def line(self, save):
        """What is left of it, and the step up to which it goes by number, if it does."""
        left = []
        while save:
            left += [save] * (save in self.on_disk)
            if not save.recorded:
                return left, save.step
            save = save.parent
        return left, -1

    def line_to_resume(self):
        line, by_number = self.line(self.head)
        later = [save for save in self.unrecorded if not self.head or save.order > self.head.order]
        return sorted(later, key=lambda save: save.order, reverse=True) + line, by_number

    def is_usable_on_node(self, save):
        return (save.path / LOCAL_MANIFEST).exists() and (save.path / "notes.json").read_text() == str(
            save.version
        )

    def restart(self, index, last_step=None):
        self.jobs[index] = self.resume(index, last_step)

    def resume(self, index, last_step=None):
        run = self.open(index, last_step=last_step)
        line, by_number = self.line_to_resume()
        whole = next((save for save in line if not save.damaged), None)
        tried = line[: line.index(whole) + 1] if whole else line
        local = [s for s in self.on_node if not (index or s.damaged or s.step >= (last_step or 10**9))]
        rolled_back_to = [self.rollback[1]] if self.rollback and [self.rollback[0]] == line[:1] else []
        bases = [*tried, *rolled_back_to] if self.on_disk else [None]
        due = [save for save in local if save.parent in bases]
        # No rule orders what is left once the line has ended or was cut short before it was recorded.
        is_open = not whole and bool(by_number >= 0 or not line) and bool(self.on_disk)
        try:
            step, version = loops.resume(run)
        except DamagedCheckpointError:
            assert not whole and not due and any(save.damaged for save in self.on_disk)
            self.note_damage()
            seen["refused resumes"] += 1
            return None
        self.note_damage()
        newest = line[0] if line else max(self.on_disk, key=lambda save: save.order, default=None)
        if taken := next((save for save in local if save.version == version), None):
            assert step == taken.step and (taken is due[-1] if due else is_open)
            seen["local resumes after a rollback" if taken.parent in rolled_back_to else "local resumes"] += 1
            return Job(run, taken.parent, step, local=taken)
        loaded = next((save for save in self.on_disk if save.version == version), None)
        assert not due and bool(loaded) == bool(self.on_disk) and step == (loaded.step if loaded else 0)
        assert loaded is whole or (is_open and not loaded.damaged and (not line or step <= by_number))
        if loaded is not newest or any(save.step > step for save in self.on_node if not index):
            assert self.alerts(), "nothing is passed over silently"
        seen["resumes" if loaded is newest else "fallbacks"] += 1
        return Job(run, loaded, step, None if loaded is newest else newest)

    def note_damage(self):
        """A resume may record only true damage."""
        nodes = self.lineage()["checkpoints"]
        for save in self.on_disk:
            if nodes.get(save.path.name, {}).get("damage") and not save.damage_shows:
                assert save.damaged
                save.damage_shows = True

    def lineage(self):
        file = self.directory / LINEAGE
        return json.loads(file.read_text()) if file.exists() else {"head": None, "checkpoints": {}}

    def roll_back(self, index, step, local_saves):
        if job := self.resume_by_name(index, step):
            self.jobs[index] = job
            seen["rollbacks"] += 1
            for _ in range(0 if index else local_saves):
                self.save_locally(asynchronous=False, cut=None, restarts=True)

    def resume_by_name(self, index, step):
        save = max((save for save in self.on_disk if save.step == step), key=self.version_number)
        run, (line, _) = self.open(index), self.line_to_resume()
        if save.damaged:
            with pytest.raises(DamagedCheckpointError, match="by name"):
                loops.resume(run, step)
            self.note_damage()
            return None
        assert loops.resume(run, step) == (step, save.version)
        newest = line[0] if line else max(self.on_disk, key=lambda save: save.order)
        return Job(run, save, step, None if save is newest else newest)

    def version_number(self, save):
        return int(save.path.name.partition("-v")[2] or 1)

    def look_and_never_save(self, step):
        """As an evaluation does, with the settings of the job that trains."""

        def checkpoints():
            folders = [save.path for save in (*self.on_disk, *self.on_node) if not save.damaged]
            return {file: file.read_bytes() for path in folders for file in path.rglob("*") if file.is_file()}

        before = checkpoints()
        if job := self.resume_by_name(0, step) if step else self.resume(0):
            job.run.close()
        assert checkpoints() == before
        seen["looks"] += 1

    def run_the_neighbour(self, cut):
        """It finds its own local step, and frees only those of ours that a shared save has passed."""
        run = self.open(0, self.root / "neighbour")
        step, version = loops.resume(run)
        assert (
            step in (self.neighbours_step, self.neighbours_step + LOCAL_INTERVAL) and (version or 0) == -step
        )
        self.neighbours_step, step = step, step + LOCAL_INTERVAL

        def save():
            if run.local_save_due(step):
                loops.save(run, step, -step, local=True)

        if not Outcome(self.root, save, cut, run.close).was_killed:
            self.neighbours_step = step
            run.close()
        freed = [save for save in self.on_node if not self.is_usable_on_node(save)]
        assert all(save.step <= self.head.step for save in freed)
        self.on_node = [save for save in self.on_node if save not in freed]
        seen["neighbours"] += 1

    def train_a_step(self, job):
        """Only now are the local steps void that this job has not resumed from."""
        assert not job.run.local_save_due(LOCAL_INTERVAL + 1)
        if job is self.jobs[0] and not job.has_trained:
            self.on_node = [save for save in self.on_node if save is job.local]
            if not job.local:
                self.rollback = job.passed_over and (job.passed_over, job.last)
        job.has_trained = True

    def save_locally(self, asynchronous, cut, restarts):
        self.train_a_step(job := self.jobs[0])
        job.step += LOCAL_INTERVAL - job.step % LOCAL_INTERVAL
        save = Save(job.step, next(self.versions), job.last)

        def action():
            if job.run.local_save_due(save.step):
                loops.save(job.run, save.step, save.version, local=True, asynchronous=asynchronous)
                job.run.wait()

        outcome = Outcome(self.root, action, cut, job.run.close)
        # One that a shared save has passed gives up its room first.
        previous = [last for last in self.on_node[-1:] if last.parent is job.last]
        for notes in self.node.glob("*/iter_*/notes.json"):
            save.path = notes.parent if notes.read_text() == str(save.version) else save.path
        self.on_node = [each for each in (*self.on_node, save) if each.path and self.is_usable_on_node(each)]
        if outcome.was_killed or outcome.was_interrupted:
            assert {*previous, save} & set(self.on_node) or not previous
            self.jobs[0] = None
            seen["local kills" if outcome.was_killed else "local interrupts"] += 1
        else:
            assert self.on_node == [save]
            seen["local saves"] += 1
        if restarts:
            self.restart(0)

    def damage_locally(self):
        os.truncate(next(self.on_node[-1].path.glob("weights/*.distcp")), 100)
        self.on_node[-1].damaged = True

    def damage(self, position, how):
        save = self.on_disk[position]
        if how == "remove":
            shutil.rmtree(save.path)
            self.forget(save)
        elif not save.damaged:
            file = next(save.path.glob("weights/*.distcp"))
            if how == "flip":
                faults.flip_bit(file, file.stat().st_size // 2)
            elif how == "truncate":
                os.truncate(file, 100)
            else:
                (save.path / ("notes.json" if how == "no notes" else "moments/.metadata")).unlink()
            save.damaged, save.damage_shows = True, how != "flip"
        seen["damages"] += 1

    def forget(self, save):
        self.on_disk.remove(save)
        self.unrecorded = [other for other in self.unrecorded if other is not save]

    def train(self, index, strides, asynchronous):
        for stride in strides:
            self.save(index, stride, asynchronous)

    def save_and_die(self, index, stride, asynchronous, cut):
        self.save(index, stride, asynchronous, cut)

    def interrupt_and_save_again(self, index, stride, asynchronous, cut):
        """As a handler of Ctrl-C does, the job saves the same step once more."""
        index = index if self.jobs[index] else 1 - index
        earlier = self.jobs[index].last
        self.save(index, stride, asynchronous, cut)
        self.save(index, 0, asynchronous, or_parent=[earlier])

    def die_in_the_last_save(self, asynchronous, cut):
        """The last step is on the node too, and the restart must still leave it on shared storage."""
        self.save_locally(asynchronous, None, restarts=False)
        last = self.jobs[0].step
        seen["kills in the last save"] += self.save(0, 0, asynchronous, cut).was_killed
        self.restart(0, last_step=last)
        if (job := self.jobs[0]) and job.step < last:
            self.save(0, last - job.step, asynchronous)
        assert not job or job.step > last or (job.last.step == last and loops.version_by_stock(job.last.path))
        self.restart(0)

    def save(self, index, stride=1, asynchronous=False, cut=None, or_parent=()):
        index = index if self.jobs[index] else 1 - index
        self.train_a_step(job := self.jobs[index])
        job.step = max(1, job.step + stride)
        save = Save(job.step, next(self.versions), job.last)

        def action():
            loops.save(job.run, save.step, save.version, asynchronous=asynchronous)
            job.run.wait()

        outcome = Outcome(self.root, action, cut, job.run.close)
        was_cut = outcome.was_killed or outcome.was_interrupted
        seen["kills" if outcome.was_killed else "interrupts" if was_cut else "saves"] += 1
        self.jobs[index] = None if outcome.was_killed else job
        if path := self.committed(save):
            lineage, save.path, job.last = self.lineage(), path, save
            save.recorded = LINEAGE in outcome.renamed
            if save.recorded:
                assert lineage["head"] == path.name
                self.check_parent(save, lineage["checkpoints"][path.name]["parent"], or_parent)
                self.head, self.unrecorded = save, []
            else:
                self.unrecorded.append(save)
            self.on_disk.append(save)
        assert was_cut or self.head is save
        self.check_retention(save, was_cut)
        return outcome

    def committed(self, save):
        for notes in self.directory.glob("step-*/notes.json"):
            manifest = notes.parent / MANIFEST
            if notes.read_text() == str(save.version) and manifest.exists() and manifest.stat().st_size:
                return notes.parent
        return None

    def check_parent(self, save, recorded, others):
        """After an interrupt, a job continues either the step that it has just saved or the one before."""
        for parent in (save.parent, *others):
            left, by_number = self.line(parent)
            if [each.path.name for each in left[:1]] == [recorded] or (
                not left and (by_number >= 0 or not recorded)
            ):
                save.parent = parent
                return
        raise AssertionError(f"{save.path.name} does not continue {recorded}")

    def check_retention(self, newest, was_cut):
        gone = [save for save in self.on_disk if not (save.path / MANIFEST).exists()]
        assert not gone or (self.head is newest and newest not in gone), "only a commit deletes"
        # A step that is saved again takes the place of its earlier saves.
        replaced = [save for save in gone if save.step == newest.step]
        line, by_number = self.line(newest)
        countable = [save for save in line if not save.damage_shows and save not in replaced]
        for save in list(self.on_disk):
            if save not in gone:
                assert save.damaged or loops.version_by_stock(save.path) == save.version
                assert was_cut or not self.keep or save not in countable[self.keep :]
                continue
            if save not in replaced:
                assert self.keep and save not in countable[: self.keep], "a resume would need it"
                assert save in line or save.step <= by_number, "it is another line's"
            self.forget(save)
            seen["deletions"] += 1


def next_event(jobs, chance):
    """Returns the name of a method of `jobs` that can happen now, and its arguments."""
    pick, index, stride = chance.choice, chance.randrange(2), chance.choice([0, 1, 1, 2])
    asynchronous, strides = pick([False, True]), chance.choices([0, 1, 1, 2], k=pick([1, 2, 3]))
    kill, interrupt = Kill(chance.randrange(MOST_OPERATIONS)), Interrupt(chance.randrange(MOST_LINES))
    steps = [save.step for save in jobs.on_disk]
    events = [("restart", index)] * 3
    events += [("look_and_never_save", pick([None, *steps[:2]])), ("run_the_neighbour", pick([None, kill]))]
    if steps:
        events += [("roll_back", index, pick(steps), pick([0, 1, 2]))] * 2
        events += [("damage", pick([-1, chance.randrange(len(steps))]), pick(DAMAGES))] * 2
    if any(jobs.jobs):
        events += [("train", index, strides, asynchronous)] * 3
        events += [("save", index, stride, asynchronous, kill)] * 2
        events += [("interrupt_and_save_again", index, stride, asynchronous, interrupt)] * 2
    if jobs.jobs[0]:
        cut = pick([None, None, kill, interrupt])
        events += [("save_locally", asynchronous, cut, pick([False, True]))] * 4
        events += [("die_in_the_last_save", asynchronous, kill)]
    if jobs.on_node:
        events += [("damage_locally",)]
    return pick(events)


def test_a_resume_takes_the_newest_whole_step_of_its_line_and_retention_spares_it():
    play(Jobs, next_event, histories=15)
    print(dict(seen))
    assert not [event for event in EVENTS if not seen[event]]
