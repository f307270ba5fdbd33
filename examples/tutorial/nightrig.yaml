extends: host  # Keep the settings in ~/.config/nightrig/nightrig.yaml, if there are any.
store: store   # A folder. A team would name a bucket, such as s3://ci/nightly.
