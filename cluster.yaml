# A Ray cluster on AWS: a CPU head, and workers with or without a Tesla T4 that come and go with the load.
# From the root of this checkout:
#
#   aws cloudformation deploy --region us-west-2 --stack-name tagserve --template-file deploy/aws.yaml \
#     --capabilities CAPABILITY_NAMED_IAM --parameter-overrides SshFrom=YOUR_ADDRESS/32      # once
#   ray up cluster.yaml
#   ray exec cluster.yaml '~/venv/bin/serve deploy ~/tagserve/deploy/serve.yaml'
#   ray attach cluster.yaml -p 8501
#
# docs/deploying.md explains each step. `ray up` turns on Ray's autoscaler v2.
cluster_name: tagserve
max_workers: 6
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
  security_group: {GroupName: tagserve}

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    # It routes and prepares models. With no CPU on offer, no model runs here.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      IamInstanceProfile: {Name: tagserve-head}
      # EC2 looks up the region's current Deep Learning Base image, which has the NVIDIA driver.
      # Ray's default is an Ubuntu 18.04, whose glibc is too old for our wheels.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  # For pipelines and for models that use no card. Ray prefers it to a T4 node for those.
  cpu:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 4}
    node_config:
      InstanceType: m6i.xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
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
  # On the head too, which plans a card for an ONNX model only if it has this.
  - ~/venv/bin/pip install --quiet --no-deps --upgrade --target ~/venv/onnxruntime-gpu onnxruntime-gpu==1.26.0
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
  # The image puts its own cuDNN on that path, ahead of the one that TensorFlow was built for.
  - >-
    ulimit -n 65536; unset LD_LIBRARY_PATH;
    ~/venv/bin/ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
