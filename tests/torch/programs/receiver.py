"""The other process of test_sharing.py."""

import torch


def serve(inbox, outbox, installs_warmalloc):
    if installs_warmalloc:
        import warmalloc.torch

        warmalloc.torch.install()
    names = {"torch": torch}
    while True:
        try:
            # Each order is source text, with the value that it calls `x`.
            source, names["x"] = inbox.get()
            names["result"] = None
            exec(source, names)
            answer = names["result"]
        except Exception as error:
            answer = f"error: {error}"
        names["x"] = None
        outbox.put(answer)
