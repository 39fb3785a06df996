"""What all workers of a soak have recorded, those of dead nodes too."""

import collections


class History:
    def __init__(self):
        self.workers = {}
        """The pid of each host's latest worker."""
        self.starts = 0
        self.entries = collections.defaultdict(list)
        """By generation."""
        self.steps = collections.defaultdict(lambda: collections.defaultdict(list))
        """By generation and step."""
        self.storage_faults = collections.Counter()
        """How many calls of a save or a resume have met each."""
        self.ends = []

    def add(self, host, record):
        record["host"] = host
        if record["event"] == "start":
            self.workers[host] = record["pid"]
            self.starts += 1
        elif record["event"] == "enter":
            self.entries[record["generation"]].append(record)
        elif record["event"] == "step":
            self.steps[record["generation"]][record["step"]].append(record)
        elif record["event"] == "storage fault":
            self.storage_faults[record["number"]] += not record["is_renewal"]
        elif record["event"] == "end":
            self.ends.append(record)

    @property
    def generation(self):
        return max(self.entries, default=0)

    def members(self):
        """The hosts of the latest generation by rank, or none unless all have entered."""
        entries = sorted(self.entries.get(self.generation, []), key=lambda each: int(each["RANK"]))
        return [each["host"] for each in entries] if entries and len(entries) == entries[0]["size"] else []

    def steps_since(self, moment):
        """How many steps the latest generation has begun since then, and has finished on every rank."""
        size = len(self.members())
        return sum(
            len(records) == size and all(each["began"] > moment for each in records)
            for records in self.steps[self.generation].values()
        )

    def committed_by_all(self, generation):
        """The last step that all of its ranks have surely committed. They record a step before its commit."""
        entry, steps = self.entries[generation][0], self.steps[generation]
        made = (step for step, records in steps.items() if len(records) == entry["size"])
        return max(made, default=entry["steps"] + 1) - 1

    def line(self):
        """The ranks' records of each step that the final model comes from. Others were made and lost."""
        line, last, generation = [], self.ends[0]["steps"], self.ends[0]["made_by"]
        while last:
            entry = self.entries[generation][0]
            for step in range(last, entry["steps"], -1):
                records = self.steps[generation][step]
                assert len(records) == entry["size"], f"not all made step {step} of generation {generation}"
                line.append(records)
            last, generation = entry["steps"], entry["made_by"]
        return line[::-1]
