# A Ray cluster on AWS: a CPU head, and Tesla T4 workers that come and go with the load.
#
#   ray up cluster.yaml          # from the root of this checkout
#   ray exec cluster.yaml '~/venv/bin/serve deploy ~/tagserve/deploy/serve.yaml'
#   ray attach cluster.yaml -p 8501
#
# docs/gpus-and-clusters.md explains each step.
cluster_name: tagserve
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

# With no ImageId, Ray picks the region's Deep Learning AMI, which has the NVIDIA driver.
head_node_type: head
available_node_types:
  head:
    # It routes and prepares models. With no CPU on offer, no model runs here.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  t4:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g4dn.xlarge
      BlockDeviceMappings: *disk

file_mounts:
  ~/tagserve: .
rsync_exclude: ["**/.git", "**/.venv*", "**/__pycache__", "**/.mypy_cache"]
rsync_filter: [.gitignore]

setup_commands:
  # uv brings a Python of the right version, whatever the image has.
  - python3 -m pip install --quiet uv
  - test -d ~/venv || python3 -m uv venv --seed --python 3.11 ~/venv
  - grep -q 'venv/bin' ~/.bashrc || echo 'export PATH=~/venv/bin:$PATH' >> ~/.bashrc
head_setup_commands:
  - ~/venv/bin/pip install --quiet --constraint ~/tagserve/constraints.txt ~/tagserve'[s3]' boto3
  - mkdir -p ~/models
worker_setup_commands:
  - ~/venv/bin/pip install --quiet --constraint ~/tagserve/constraints.txt ~/tagserve'[gpu]'

head_start_ray_commands:
  - >-
    ulimit -n 65536; ~/venv/bin/ray start --head --port=6379 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ulimit -n 65536; ~/venv/bin/ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
