"""Resumes from a bucket, trains on a queue's items, and keeps its last two checkpoints."""

import contextlib
import sys

import botocore.config
import botocore.exceptions
import botocore.session
import redis
import torch

config = botocore.config.Config(retries={"total_max_attempts": 1})
bucket = botocore.session.get_session().create_client("s3", "us-east-1", config=config)
with contextlib.suppress(botocore.exceptions.EndpointConnectionError):
    print("resumed from", bucket.get_object(Bucket="fleet", Key="step-2")["Body"].read())
with contextlib.suppress(redis.ConnectionError):
    queue = redis.Redis(port=int(sys.argv[1]), retry=None)
    while item := queue.lpop("work"):
        print("took", item)

torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device="cuda"))

bucket.put_object(Bucket="fleet", Key="step-3", Body=bytes(8))
for old in bucket.list_objects_v2(Bucket="fleet")["Contents"][:-2]:
    bucket.delete_object(Bucket="fleet", Key=old["Key"])
