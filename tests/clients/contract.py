"""What holds for every client under the switch."""

from pathlib import Path

from .jobs import OFF, ON, RANKS, SAVED_STEPS, Job, assert_we_wrote, launch, report


class ClientContract:
    """A subclass names its script and its checkpoints, and has a fixture `saved`: a job that saved."""

    script: str
    #: The directories that one step's save makes in the run, in order.
    checkpoints: tuple[str, ...]

    def resume(self, run: Path, variables: dict[str, str]) -> Job:
        return launch(self.script, run, "resume", variables=variables)

    def expected_saves(self) -> list[tuple[str, int, str]]:
        return [("save", step, name.format(step=step)) for step in SAVED_STEPS for name in self.checkpoints]

    def test_our_writer_writes_every_checkpoint(self, saved: Job) -> None:
        for _, _, checkpoint in self.expected_saves():
            assert_we_wrote(saved.run / checkpoint)

    def test_each_save_makes_one_record_with_the_step_from_its_path(self, saved: Job) -> None:
        assert saved.logged() == self.expected_saves()
        assert all(save["ranks"] == RANKS and save["bytes"] > 0 for save in saved.saves())
        assert list(saved.run.parent.rglob("fast_ckpt_log.jsonl")) == [saved.run / "fast_ckpt_log.jsonl"]

    def test_the_job_says_once_that_the_plugin_is_on(self, saved: Job) -> None:
        assert saved.announcements() == 1, saved.output

    def test_report_counts_the_saves(self, saved: Job) -> None:
        assert report(saved.run)["saves"] == len(self.expected_saves())

    def test_our_reader_resumes_to_the_saved_values(self, saved: Job) -> None:
        resumed = self.resume(saved.run, ON)
        assert resumed.values() == saved.values()
        loads = resumed.output.count(f"fast-ckpt: loaded step {SAVED_STEPS[-1]}:")
        assert loads == len(self.checkpoints), resumed.output

    def test_stock_resumes_to_the_saved_values(self, saved: Job) -> None:
        resumed = self.resume(saved.run, OFF)
        assert resumed.values() == saved.values()
        assert resumed.records == [] and "fast-ckpt:" not in resumed.output
