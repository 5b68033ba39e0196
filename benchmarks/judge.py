"""How long a step waits for a slow judge: python -m benchmarks.judge

examples/judge.py grades 256 responses, with a server on loopback that takes 1 to 2 s for each.
"""

import json
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from glassloop.configs.schema import RewardConfig
from glassloop.rollout.rewards.grader import Grader
from glassloop.trajectory import Problem

JUDGE = f"{Path(__file__).parents[1]}/examples/judge.py:Judge"
RESPONSES = 256


class SlowJudge(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(random.uniform(1, 2))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": "YES"}}]}).encode())

    def log_message(self, *_: object) -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = RESPONSES


def main() -> None:
    problem = Problem("0", "made", None, "Q?", "a", {})
    with Server(("127.0.0.1", 0), SlowJudge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        args = {"url": f"http://127.0.0.1:{server.server_port}/v1", "model": "judge"}
        for concurrency in (RESPONSES, 8):
            with Grader(RewardConfig(name=JUDGE, args=args, concurrency=concurrency)) as grader:
                start = time.perf_counter()
                grades = [f.result() for f in grader.submit_group(problem, ["a"] * RESPONSES)]
                seconds = time.perf_counter() - start
            judged = sum(grade.score == 1 for grade in grades)
            print(f"reward.concurrency={concurrency}: {judged} grades in {seconds:.1f} s")
        server.shutdown()


if __name__ == "__main__":
    main()
