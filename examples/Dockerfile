# From the top of a clone:  docker build --file examples/Dockerfile --tag my-image:1 .
# Any base with Python 3.11 or newer will do. pip keeps a torch that is there already.
FROM python:3.12-slim

COPY pyproject.toml README.md LICENSE /opt/reconvene/
COPY src /opt/reconvene/src
RUN pip install --no-cache-dir '/opt/reconvene[torch,etcd]' && rm -r /opt/reconvene

WORKDIR /app
COPY examples/elastic_lm.py examples/train_lm.py ./

# No shell and no init process around it: a shell would keep SIGTERM from reaching the job.
ENTRYPOINT ["reconvene", "run"]
CMD ["elastic_lm.py"]
