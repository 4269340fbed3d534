AWSTemplateFormatVersion: "2010-09-09"
Description: >-
  The permissions that `orchestrator cluster` and `orchestrator submit` need. Attach the policy
  orchestrator-user to each user or role that runs them.

Parameters:
  DataBucket:
    Type: String
    Default: ""
    Description: An optional data bucket that clusters may read through cluster.read.

Conditions:
  HasDataBucket:
    Fn::Not:
      - Fn::Equals: [{Ref: DataBucket}, ""]

Resources:
  # The permissions boundary of all node roles. Without it, a user who can create roles could
  # create an administrator role.
  Boundary:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      ManagedPolicyName: orchestrator-node-boundary
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: ssm:GetParameter
            Resource: {Fn::Sub: "arn:${AWS::Partition}:ssm:*:${AWS::AccountId}:parameter/orchestrator/secrets/*"}
          - Effect: Allow
            Action: [s3:ListBucket, s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: {Fn::Sub: "arn:${AWS::Partition}:s3:::orchestrator-${AWS::AccountId}-*"}
            Condition: {StringEqualsIfExists: {s3:ResourceAccount: {Fn::Sub: "${AWS::AccountId}"}}}
          - Fn::If:
              - HasDataBucket
              - Effect: Allow
                Action: [s3:ListBucket, s3:GetObject]
                Resource:
                  - Fn::Sub: "arn:${AWS::Partition}:s3:::${DataBucket}"
                  - Fn::Sub: "arn:${AWS::Partition}:s3:::${DataBucket}/*"
              - Ref: AWS::NoValue
          - Effect: Allow
            Action: [kms:CreateGrant, kms:Decrypt, kms:DescribeKey, kms:GenerateDataKeyWithoutPlaintext, kms:ReEncrypt*]
            Resource: "*"
            Condition: {StringLike: {kms:ViaService: [ec2.*.amazonaws.com, ssm.*.amazonaws.com]}}
          - Effect: Allow
            Action: ec2:DescribeInstances
            Resource: "*"
          - Effect: Allow
            Action: ec2:RunInstances
            Resource: {Fn::Sub: "arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:instance/*"}
            Condition: {"Null": {aws:RequestTag/orchestrator:cluster: "false"}}
          - Effect: Allow
            Action: ec2:RunInstances
            Resource:
              - Fn::Sub: "arn:${AWS::Partition}:ec2:*:*:image/*"
              - Fn::Sub: "arn:${AWS::Partition}:ec2:*:*:subnet/*"
              - Fn::Sub: "arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:volume/*"
              - Fn::Sub: "arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:network-interface/*"
              - Fn::Sub: "arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:spot-instances-request/*"
          - Effect: Allow
            Action: [ec2:RunInstances, ec2:TerminateInstances]
            Resource:
              - Fn::Sub: "arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:instance/*"
              - Fn::Sub: "arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:security-group/*"
            Condition: {"Null": {aws:ResourceTag/orchestrator:cluster: "false"}}
          - Effect: Allow
            Action: ec2:CreateTags
            Resource: {Fn::Sub: "arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:*/*"}
            Condition: {StringEquals: {ec2:CreateAction: RunInstances}}
          - Effect: Allow
            Action: iam:PassRole
            Resource: {Fn::Sub: "arn:${AWS::Partition}:iam::${AWS::AccountId}:role/orchestrator/*"}
            Condition: {StringEquals: {iam:PassedToService: ec2.amazonaws.com}}

  User:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      ManagedPolicyName: orchestrator-user
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: DescribeResources
            Effect: Allow
            Action:
              - ec2:DescribeImages
              - ec2:DescribeInstances
              - ec2:DescribeInstanceTypeOfferings
              - ec2:DescribeInstanceTypes
              - ec2:DescribeKeyPairs
              - ec2:DescribeSecurityGroups
              - ec2:DescribeSpotPriceHistory
              - ec2:DescribeSubnets
              - ec2:DescribeVpcs
              - iam:ListInstanceProfiles
              - iam:ListRoles
              - pricing:GetProducts
              - servicequotas:GetAWSDefaultServiceQuota
              - servicequotas:GetServiceQuota
            Resource: "*"
          - Sid: ReadImageParameters
            Effect: Allow
            Action: ssm:GetParameter
            Resource: {Fn::Sub: "arn:${AWS::Partition}:ssm:*::parameter/aws/service/*"}
          - Sid: RecordsAndSecrets
            Effect: Allow
            Action: [ssm:DeleteParameter, ssm:GetParameter, ssm:GetParametersByPath, ssm:PutParameter]
            Resource: {Fn::Sub: "arn:${AWS::Partition}:ssm:*:${AWS::AccountId}:parameter/orchestrator/*"}
          - Sid: Results
            Effect: Allow
            Action:
              - s3:AbortMultipartUpload
              - s3:CreateBucket
              - s3:DeleteObject
              - s3:GetBucketPublicAccessBlock
              - s3:GetObject
              - s3:ListBucket
              - s3:PutBucketPublicAccessBlock
              - s3:PutLifecycleConfiguration
              - s3:PutObject
            Resource: {Fn::Sub: "arn:${AWS::Partition}:s3:::orchestrator-${AWS::AccountId}-*"}
            Condition: {StringEqualsIfExists: {s3:ResourceAccount: {Fn::Sub: "${AWS::AccountId}"}}}
          - Fn::If:
              - HasDataBucket
              - Sid: Data
                Effect: Allow
                Action: [s3:ListBucket, s3:GetObject]
                Resource:
                  - Fn::Sub: "arn:${AWS::Partition}:s3:::${DataBucket}"
                  - Fn::Sub: "arn:${AWS::Partition}:s3:::${DataBucket}/*"
              - Ref: AWS::NoValue
          - Sid: CreateTaggedResources
            Effect: Allow
            Action: [ec2:CreateSecurityGroup, ec2:ImportKeyPair, ec2:RunInstances]
            Resource:
              - Fn::Sub: "arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:instance/*"
              - Fn::Sub: "arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:key-pair/*"
              - Fn::Sub: "arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:security-group/*"
            Condition: {"Null": {aws:RequestTag/orchestrator:cluster: "false"}}
          - Sid: UseLaunchResources
            Effect: Allow
            Action: [ec2:CreateSecurityGroup, ec2:RunInstances]
            Resource:
              - Fn::Sub: "arn:${AWS::Partition}:ec2:*:*:image/*"
              - Fn::Sub: "arn:${AWS::Partition}:ec2:*:*:subnet/*"
              - Fn::Sub: "arn:${AWS::Partition}:ec2:*:*:vpc/*"
              - Fn::Sub: "arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:network-interface/*"
              - Fn::Sub: "arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:volume/*"
          - Sid: TagOnCreate
            Effect: Allow
            Action: ec2:CreateTags
            Resource: {Fn::Sub: "arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:*/*"}
            Condition: {StringEquals: {ec2:CreateAction: [CreateSecurityGroup, ImportKeyPair, RunInstances]}}
          - Sid: ManageTaggedResources
            Effect: Allow
            Action:
              - ec2:AuthorizeSecurityGroupIngress
              - ec2:DeleteKeyPair
              - ec2:DeleteSecurityGroup
              - ec2:GetConsoleOutput
              - ec2:RevokeSecurityGroupIngress
              - ec2:RunInstances
              - ec2:TerminateInstances
            Resource: {Fn::Sub: "arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:*/*"}
            Condition: {"Null": {aws:ResourceTag/orchestrator:cluster: "false"}}
          - Sid: ReadBoundary
            Effect: Allow
            Action: [iam:GetPolicy, iam:GetPolicyVersion]
            Resource: {Ref: Boundary}
          - Sid: CreateRolesWithBoundary
            Effect: Allow
            Action: [iam:CreateRole, iam:PutRolePolicy]
            Resource: {Fn::Sub: "arn:${AWS::Partition}:iam::${AWS::AccountId}:role/orchestrator/*"}
            Condition: {StringEquals: {iam:PermissionsBoundary: {Ref: Boundary}}}
          - Sid: ManageRoles
            Effect: Allow
            Action:
              - iam:AddRoleToInstanceProfile
              - iam:CreateInstanceProfile
              - iam:DeleteInstanceProfile
              - iam:DeleteRole
              - iam:DeleteRolePolicy
              - iam:DetachRolePolicy
              - iam:ListAttachedRolePolicies
              - iam:ListRolePolicies
              - iam:RemoveRoleFromInstanceProfile
              - iam:TagInstanceProfile
              - iam:TagRole
            Resource:
              - Fn::Sub: "arn:${AWS::Partition}:iam::${AWS::AccountId}:instance-profile/orchestrator/*"
              - Fn::Sub: "arn:${AWS::Partition}:iam::${AWS::AccountId}:role/orchestrator/*"
          - Sid: PassRolesToEc2
            Effect: Allow
            Action: iam:PassRole
            Resource: {Fn::Sub: "arn:${AWS::Partition}:iam::${AWS::AccountId}:role/orchestrator/*"}
            Condition: {StringEquals: {iam:PassedToService: ec2.amazonaws.com}}
          - Sid: CreateSpotServiceRole
            Effect: Allow
            Action: iam:CreateServiceLinkedRole
            Resource: {Fn::Sub: "arn:${AWS::Partition}:iam::${AWS::AccountId}:role/aws-service-role/spot.amazonaws.com/*"}
            Condition: {StringEquals: {iam:AWSServiceName: spot.amazonaws.com}}
