"""ElasticLoader's copies to a GPU, which run on a side stream."""


def test_batches_arrive_whole_while_the_gpu_is_behind_and_count_when_they_are_yielded(run):
    job = run(1, text="""
        class Rows:
            def __len__(self):
                return 64
            def __getitem__(self, index):
                return {"row": [torch.full([2**18], index)]}

        rows, busy = Rows(), torch.eye(4096, device="cuda")
        for dataset in (rows, rc.Shards(range(64), lambda index: [rows[index]])):
            loader, sums = rc.ElasticLoader(dataset, 4, shuffle=False, device="cuda", pin_memory=True), []
            for step, batch in enumerate(loader, 1):
                assert batch["row"][0].is_cuda and loader.state_dict()["position"] == 4 * step
                busy = busy @ busy  # The sum runs long after the script has let go of the batch.
                sums.append(batch["row"][0].sum(1))
            kit.record(event="end", rows=(torch.cat(sums) / 2**18).tolist())
        """).ends_with(0)  # fmt: skip
    assert [each["rows"] for each in job.events("end")] == [list(range(64))] * 2
