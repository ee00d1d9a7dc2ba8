# What cluster.yaml needs of an AWS account, in place of Ray's defaults: those give the head all of EC2
# and S3, and open SSH to the world. docs/deploying.md has the command.
AWSTemplateFormatVersion: "2010-09-09"
Description: The role and the security group of a tagserve cluster

Parameters:
  SshFrom:
    Type: String
    Description: The addresses that may reach the nodes by SSH, such as 203.0.113.7/32
    AllowedPattern: '^[0-9.]+/([89]|[12][0-9]|3[0-2])$'
  ModelsBucket:
    Type: String
    Default: ""
    Description: The name of a bucket that the head may read, if the models are in one

Conditions:
  HasBucket:
    Fn::Not: [{Fn::Equals: [{Ref: ModelsBucket}, ""]}]

Resources:
  # In the region's default VPC. Ray finds it by its name, and adds no rule to a group that has some.
  Group:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupName: tagserve
      GroupDescription: The nodes of a tagserve cluster
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: {Ref: SshFrom}}
  BetweenNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: {Fn::GetAtt: [Group, GroupId]}
      SourceSecurityGroupId: {Fn::GetAtt: [Group, GroupId]}
      IpProtocol: "-1"

  # Workers have no role, and the head may give them none.
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: tagserve-head
      Roles: [{Ref: HeadRole}]
  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: sts:AssumeRole, Principal: {Service: ec2.amazonaws.com}}
      Policies:
        - PolicyName: scale-the-cluster
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [ec2:DescribeImages, ec2:DescribeInstances, ec2:DescribeInstanceTypes]
                Resource: "*"
              - Effect: Allow
                Action: ssm:GetParameters
                Resource: arn:aws:ssm:*::parameter/aws/service/deeplearning/*
              # A new instance must have this cluster's tag, its group, and an image of Amazon's.
              - Effect: Allow
                Action: ec2:RunInstances
                Resource: arn:aws:ec2:*:*:instance/*
                Condition: {StringEquals: {aws:RequestTag/ray-cluster-name: tagserve}}
              - Effect: Allow
                Action: ec2:RunInstances
                Resource: arn:aws:ec2:*::image/*
                Condition: {StringEquals: {ec2:Owner: amazon}}
              - Effect: Allow
                Action: ec2:RunInstances
                Resource:
                  - Fn::Sub: arn:aws:ec2:*:*:security-group/${Group.GroupId}
                  - arn:aws:ec2:*:*:key-pair/*
                  - arn:aws:ec2:*:*:network-interface/*
                  - arn:aws:ec2:*:*:subnet/*
                  - arn:aws:ec2:*:*:volume/*
              - Effect: Allow
                Action: ec2:CreateTags
                Resource: "*"
                Condition: {StringEquals: {ec2:CreateAction: RunInstances}}
              - Effect: Allow
                Action: [ec2:CreateTags, ec2:TerminateInstances]
                Resource: arn:aws:ec2:*:*:instance/*
                Condition: {StringEquals: {aws:ResourceTag/ray-cluster-name: tagserve}}
  ReadModels:
    Type: AWS::IAM::Policy
    Condition: HasBucket
    Properties:
      PolicyName: read-the-models
      Roles: [{Ref: HeadRole}]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:GetObject, s3:ListBucket]
            Resource:
              - Fn::Sub: arn:aws:s3:::${ModelsBucket}
              - Fn::Sub: arn:aws:s3:::${ModelsBucket}/*
