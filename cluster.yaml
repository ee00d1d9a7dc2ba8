# A Ray cluster on AWS: a CPU head, and Tesla T4 workers that come and go with the load.
# From the root of this checkout:
#
#   ray up cluster.yaml
#   aws iam put-role-policy --role-name ray-autoscaler-v1 --policy-name find-image \
#     --policy-document file://deploy/find-image-policy.json        # once for each account
#   ray exec cluster.yaml '~/venv/bin/serve deploy ~/tagserve/deploy/serve.yaml'
#   ray attach cluster.yaml -p 8501
#
# docs/deploying.md explains each step. `ray up` turns on Ray's autoscaler v2.
cluster_name: tagserve
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    # It routes and prepares models. With no CPU on offer, no model runs here.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      # EC2 looks up the region's current Deep Learning Base image, which has the NVIDIA driver.
      # Ray's default is an Ubuntu 18.04, whose glibc is too old for our wheels.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  t4:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g4dn.xlarge
      ImageId: *image
      BlockDeviceMappings: *disk

file_mounts:
  ~/tagserve: .
rsync_exclude: ["**/.git", "**/.venv*", "**/__pycache__", "**/.mypy_cache"]
rsync_filter: [.gitignore]

setup_commands:
  # Into a folder of its own, since Ubuntu lets pip add nothing to the system's Python.
  - /usr/bin/python3 -m pip install --quiet --upgrade --target ~/uv uv==0.13.15
  # Ray refuses a node whose Python differs from the head's, even in the patch version.
  - >-
    version=3.11.18; test "$(~/venv/bin/python -V 2>&1)" = "Python $version"
    || ~/uv/bin/uv venv --clear --seed --python $version ~/venv
  - grep -qF 'PATH=~/venv/bin' ~/.bashrc || echo 'export PATH=~/venv/bin:$PATH' >> ~/.bashrc
head_setup_commands:
  - ~/venv/bin/pip install --quiet --constraint ~/tagserve/constraints.txt ~/tagserve'[s3]' boto3
  - mkdir -p ~/models
worker_setup_commands:
  - >-
    ~/venv/bin/pip install --quiet --constraint ~/tagserve/constraints.txt
    --constraint ~/tagserve/deploy/constraints-cuda.txt ~/tagserve'[gpu]'

# A second `ray up` runs these again, on nodes where the first one's Ray still holds the ports.
head_start_ray_commands:
  - ~/venv/bin/ray stop
  - >-
    ulimit -n 65536; ~/venv/bin/ray start --head --port=6379 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ~/venv/bin/ray stop
  - ulimit -n 65536; ~/venv/bin/ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
