"""A real S3 server, and an emulator of Google's, on the loopback of a namespace with no route out."""

import json
import subprocess
import sys

from tests.support import need, until

KEY, SECRET = "dummy", "dummy-secret"


class Server:
    def __init__(self, host, folder, command):
        self.host = host
        self._folder = folder
        self._command = command
        self.process = None
        folder.mkdir()

    def start(self):
        with open(self._folder / "log", "ab") as log:
            command = [*self.host.prefix, "setpriv", "--pdeathsig=KILL", *self._command]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self._folder)

    def kill(self):
        self.process.kill()
        self.process.wait()

    close = kill


class S3(Server):
    """SeaweedFS, with the bucket `bucket`."""

    def __init__(self, host, folder):
        need("weed")
        flags = ["-dir=/tmp", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        flags += ["-admin.ui=false", "-webdav=false", "-s3.config=/tmp/s3.json"]
        # It has sockets with fixed names in /tmp, so each server gets its folder there.
        isolated = 'exec 3<"$(command -v weed)"; mount --bind . /tmp; exec /proc/self/fd/3 mini "$@"'
        super().__init__(host, folder, ["unshare", "--mount", "sh", "-ec", isolated, "-", *flags])
        identity = {
            "name": "a",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.env = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        self.env |= {"AWS_ENDPOINT_URL": "http://127.0.0.1:8333", "AWS_EC2_METADATA_DISABLED": "true"}
        self.env |= {"NO_PROXY": "*", "no_proxy": "*"}
        self.start()
        until(lambda: host.run("ss -Hltn sport = :8333"), "the S3 server to listen")
        until(
            lambda: self.ask(
                "fs.makedirs('bucket', exist_ok=True) or fs.pipe('bucket/up', bytes(9999)) or 1"
            ),
            "a bucket",
        )

    def ask(self, expression):
        """The value of an expression about the file system `fs`, or None if that fails."""
        code = f"import json, s3fs; fs = s3fs.S3FileSystem(); print(json.dumps({expression}, default=str))"
        variables = [f"{name}={value}" for name, value in self.env.items()]
        done = subprocess.run(
            [*self.host.prefix, "env", *variables, sys.executable, "-c", code], capture_output=True
        )
        return None if done.returncode else json.loads(done.stdout)

    def directories(self, folder):
        """Those that hold a file."""
        return sorted(
            {path.removeprefix(f"{folder}/").partition("/")[0] for path in self.ask(f"fs.find({folder!r})")}
        )


class GCS(Server):
    def __init__(self, host, folder):
        flags = ["--host=127.0.0.1", "--port=9023", "--default-bucket=bucket", "--in-memory"]
        super().__init__(host, folder, [sys.executable, "-m", "gcp_storage_emulator", "start", *flags])
        self.options = {"endpoint_url": "http://127.0.0.1:9023", "token": "anon", "project": "dummy"}
        self.env = {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false", "NO_GCE_CHECK": "true", "NO_PROXY": "*"}
        self.start()
        until(lambda: host.run("ss -Hltn sport = :9023"), "the emulator to listen")
