"""Hand copies of a waiting job to its node, as `train` does last, without the cost of running it for each.

Usage: submit_copies.py JOB COUNT, with the job's code in base64 as the input. It prints the new ids.
"""

import base64
import dataclasses
import os
import sys
import time
from pathlib import Path

from provision.config import inventory
from provision.config.access import Access
from provision.config.project import open_project
from provision.jobs.ssh.client import connect
from provision.jobs.submission import new_id
from provision.shared.jobs.record import Record
from provision.shared.protocol.call import Call
from provision.shared.protocol.jobs import Jobs

job, count = sys.argv[1], int(sys.argv[2])
code = base64.b64decode(sys.stdin.read())
project = open_project(Path.cwd(), os.environ, Access(), [], None)
with connect(inventory.load(inventory.find([], os.environ, Path.cwd()), project), Access(), lambda _: None) as client:
    original = client.find(job).record
    for _ in range(count):
        copy = new_id()
        spec = dataclasses.replace(original.spec, id=copy, output=copy)
        record = Record(spec, original.term, original.lead, original.witnesses, time.time(), restarts_left=0)
        call = Call(Jobs.coordinate, record=record.raw(), start_parameters={"secrets": {}, "likely": []})
        client.call(record.lead, call, uploads={"code": lambda: iter([code])})
        while not client.call(record.lead, Call(Jobs.statuses_of, jobs=[copy]))[copy]["record"]["waiting_for"]:
            time.sleep(0.1)
        print(copy)
