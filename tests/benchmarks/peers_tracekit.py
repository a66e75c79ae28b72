"""tracekit's run in the race: an ordinary replay, recorded to a file."""

from tests.benchmarks.peers import Result, folder, read_course
from tracekit_flower import replay


def main():
    result = Result()

    def on_round(round):
        if round.round:
            result.finish_round(sum(turn.steps for turn in round.clients), round.metrics.central["accuracy"])

    replay(folder() / "fleet.h5", folder() / "replay.h5", force=True, on_round=on_round, **read_course().settings)


if __name__ == "__main__":
    main()
