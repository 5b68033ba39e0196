
import os
import time

def spring(trap, parent):
    # Once, run the code that a test has left for this row.
    try:
        os.rename(trap, trap + ".sprung")
    except FileNotFoundError:
        return
    exec(open(trap + ".sprung").read(), {"os": os, "time": time, "trainer": parent})

def vowels(response, answer, row):
    spring(f"{__file__}.{row['prompt'].rstrip('?')}", os.getppid())
    if row.get("trouble") == "raise":
        raise ValueError("no gold")
    if row.get("trouble") == "hang":
        time.sleep(60)
    if "trouble" in row:
        return {"nan": float("nan"), "none": None}.get(row["trouble"], row["trouble"])
    count = sum(map(response.lower().count, "aeiou"))
    return {"reward": min(count, 2) / 2, "pred": str(count), "vowels": count}
