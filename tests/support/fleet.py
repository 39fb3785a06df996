"""One job's agents on namespace hosts."""

from tests.support import SCRIPTS, until

# For a test that needs all its nodes in the first generation. Under load, one can miss the usual last call.
WAIT_FOR_ALL = "--rdzv-conf=last_call_timeout=60"


class Fleet:
    """The endpoint is the first host, whose first agent coordinates."""

    def __init__(self, network, launch, folder, names="ABCD"):
        self.network = network
        self.hosts = {name: network.host(name) for name in names}
        self.agents = {}
        self.endpoint = self.hosts[names[0]].address
        self._launch = launch
        self._folder = folder

    def configure(self, nnodes, *flags, busy=False):
        self._flags = [f"--nnodes={nnodes}", "--rdzv-backend=c10d", *flags]
        self._flags += ["--preload=torch.distributed"] * busy
        self._env = {"BUSY": "1" * busy, "RECONVENE_TOKEN": "secret"}

    def form(self, names, nnodes, *flags, busy=False):
        self.configure(nnodes, *flags, busy=busy)
        self.start(names[0]).wait_for("nodes here|RANK")
        for name in names[1:]:
            self.start(name)
        return self.settles_as(names)

    def start(self, name, *flags, command=(SCRIPTS / "member.py",), env=None, **options):
        words = [*self._flags, f"--rdzv-endpoint={self.endpoint}", *flags, *command]
        self.agents[name] = self._launch(*words, on=self.hosts[name], env=self._env | (env or {}), **options)
        return self.agents[name]

    def kill(self, name):
        self.agents[name].process.kill()
        self.agents.pop(name).wait()

    def cut(self, names):
        self.network.cut(*(self.hosts[name] for name in names))

    def heal(self, names):
        self.network.heal(self.hosts[names[0]])

    def tell(self, file, text=""):
        (draft := self._folder / "draft").write_text(str(text))
        draft.rename(self._folder / file)

    def has(self, file):
        return (self._folder / file).exists()

    def starts(self, name):
        """The number of workers in the job, each time that this node's started."""
        return [record["size"] for record in self.agents[name].records()]

    def settles_as(self, names, *, restarts=0, after=None):
        """Until just these hosts work together, ranked in this order. Returns a mark for `after`."""

        def store():
            latest = [(self.agents[name].records() or [{}])[-1] for name in names]
            seen = [(record.get("rank"), record.get("size"), record.get("restarts")) for record in latest]
            stores = {record.get("store") for record in latest}
            wanted = [(rank, len(names), restarts) for rank in range(len(names))]
            assert all(self.agents[name].running for name in names), self
            return seen == wanted and len(stores) == 1 and stores != {after} and stores.pop()

        return until(store, lambda: f"{names} to work together\n{self}")

    def finish(self):
        self.tell("done")
        self.ends_with(0)

    def ends_with(self, status):
        for agent in self.agents.values():
            assert agent.wait() == status, self

    def __repr__(self):
        return "\n".join(f"===== {name}: {agent}" for name, agent in self.agents.items())
