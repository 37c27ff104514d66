"""Runs a test again, in a fresh process, if its worker died under it. See "Tests" in docs/architecture.md."""

import subprocess
import sys

import pytest

_MOST_CRASHES = 3  # below the number after which xdist gives up and leaves tests unrun


class RerunCrashed:
    """A test that fails in any other way, or dies again, still fails the run."""

    def __init__(self):
        self.crashed, self.failed = [], set()

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem):
        self.crashed.append(crashitem)

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.failed.add(report.nodeid)

    def pytest_collectreport(self, report):
        self.pytest_runtest_logreport(report)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session):
        yield  # so that the summary comes first
        only_crashes = self.failed == set(self.crashed) and 0 < len(self.crashed) <= _MOST_CRASHES
        if session.exitstatus == pytest.ExitCode.TESTS_FAILED and only_crashes:
            print("\nA WORKER DIED. Its test runs again in a fresh process, and that decides.", flush=True)
            command = [sys.executable, "-m", "pytest", *sorted(self.failed)]
            session.exitstatus = subprocess.run(command, cwd=session.config.rootpath).returncode
