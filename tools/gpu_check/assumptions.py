"""What docs/safety.md assumes of the driver, and which checks settle each assumption."""

from gpu_check.results import FAILED, NOT_CHECKED, PASSED, Check, Results

# The evidence is every check whose name holds one of the texts. One GPU cannot settle those that have none.
EVIDENCE = {
    "An event stays valid, and completes, after its stream is destroyed": (
        "AFenceFollowsItsLatestRecordAndOutlivesItsStream",
        "a destroyed stream",
    ),
    "A stream's id is never reused, and differs between threads' default streams": (
        "StreamIdsOutliveHandles",
        "EachThreadsDefaultStreamHasAnIdOfItsOwn",
    ),
    "An event on the legacy stream covers every thread's default stream": ("another thread's default stream",),
    "Relaxed capture mode makes growth safe during a capture": ("ACapturingStreamTakesNoFenceAndMemoryCanStillGrow",),
    "Once its fence has completed, a page can move while other work runs": ("page moves",),
    "Copies and kernels may span adjacent pages, on the device or the host": (
        "PagesOfEitherKindBackARunAndCanMove",
        "extents of several sizes",
        "KernelsSeeTheirOwnData/planned",
    ),
    "cudaMalloc and pools align to 512 bytes": ("ChunksAreAlignedAndUsable", "APoolKeepsItsMemoryUntilItIsTrimmed"),
    "Pools grow in steps of at most 32 MiB, and a trim releases what is idle": ("APoolKeepsItsMemoryUntilItIsTrimmed",),
    "Mapping does not wait for running kernels": ("mapping beside a running kernel",),
    "A map, a grant or an unmap that fails changes nothing": ("failed calls change nothing",),
    "At exit the runtime answers that it is unloading, and does not crash": ("a call at exit",),
    "A stream's wait holds to the event's record before it": ("a wait between streams",),
    "A graph runs on after new memory has come to its addresses": ("a graph after a sleep",),
    "Another process can map an extent through a file descriptor": ("sharing with a second process",),
    "An event can follow another GPU's stream": (),
    "One grant opens a run of pages to peers, and NCCL and network cards can register them": (),
}


def conclude(results: Results) -> None:
    results.assumptions = [Check("assumptions", name, *_judge(texts, results)) for name, texts in EVIDENCE.items()]


def _judge(texts: tuple[str, ...], results: Results) -> tuple[str, str]:
    if not texts:
        return NOT_CHECKED, "it takes two GPUs"
    evidence = [check for check in results.checks if any(text in check.name for text in texts)]
    if failed := [check.name for check in evidence if check.verdict == FAILED]:
        return FAILED, ", ".join(failed)
    if missing := [text for text in texts if not any(text in c.name and c.verdict == PASSED for c in evidence)]:
        return NOT_CHECKED, f"no result from: {', '.join(missing)}"
    if results.is_standin:
        return NOT_CHECKED, "a stand-in behaves as it was written to"
    return PASSED, ", ".join(texts)
