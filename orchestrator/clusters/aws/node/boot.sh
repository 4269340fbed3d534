#!/bin/sh
# A node's EC2 user data, which runs once, as root. Powering off terminates the instance.
# ray_config.build_user_data exports the other uppercase variables above this comment.
export HOME=/opt/orchestrator
export ORCHESTRATOR_HOME="$HOME/home" PYTHONPATH="$HOME/bootstrap" PYTHONUNBUFFERED=1
PATH="$HOME/overlay-venv/bin:$HOME/venv/bin:$PATH:$HOME/tools/bin"

power_off() {
    poweroff
    sleep 60
    poweroff --force --force
}

call_s3() {
    "$HOME/venv/bin/python" -c \
        'import boto3, sys; getattr(boto3.client("s3"), sys.argv[1])(*sys.argv[2:])' "$@"
}

# A download may fail, and a new IAM role takes time to propagate.
install_with_retries() {
    for delay_seconds in 0 10 30; do
        sleep "$delay_seconds"
        timeout "$((boot_time + 1200 - $(date +%s)))" sh "$0" install && return
        [ "$(date +%s)" -lt "$((boot_time + 1100))" ] || break
    done
    return 1
}

# Each step is idempotent, and fast on an image where it has already run.
if [ "${1-}" = install ]; then
    set -eux
    command -v uv || { python3 -m venv tools && tools/bin/pip install --quiet 'uv>=0.9'; }
    # Ray requires the same patch release on all nodes, but uv cannot download every release.
    [ -x venv/bin/pip ] || uv venv --clear --seed --python "$PYTHON_VERSION" venv ||
        uv venv --clear --seed --managed-python --python "${PYTHON_VERSION%.*}" venv
    uv pip install --python venv/bin/python "boto3==$BOTO3_VERSION"
    call_s3 download_file "$BUCKET" "$BOOTSTRAP_ARCHIVE_KEY" bootstrap.zip
    rm -rf bootstrap
    venv/bin/python -m zipfile --extract bootstrap.zip bootstrap
    uv pip install --python venv/bin/python --compile-bytecode \
        --requirement bootstrap/requirements.txt --constraint bootstrap/constraints.txt
    # For each job with requirements, Ray copies the virtual environment that it runs in. It
    # therefore runs in an empty one, which reaches the packages through a .pth file.
    venv/bin/python -m venv --without-pip overlay-venv
    overlay_packages=$(echo overlay-venv/lib/python*/site-packages)
    echo "$HOME"/venv/lib/python*/site-packages >"$overlay_packages/venv.pth"
    exit
fi

# Arm the deadline first. It depends on nothing that could fail to install.
(
    echo -1000 2>/dev/null >/proc/self/oom_score_adj
    while [ "$(date +%s)" -lt "$DEADLINE" ]; do sleep 1; done
    power_off
) &

# Power off after a reboot, when this script does not run and the node has no Ray and no deadline.
# The instance check exempts other instances that are launched from an image of this one.
mkdir -p /var/lib/cloud/scripts/per-boot
cat >/var/lib/cloud/scripts/per-boot/orchestrator <<END
#!/bin/sh
[ "\$(readlink /var/lib/cloud/instance)" != "$(readlink /var/lib/cloud/instance)" ] || poweroff
END
chmod +x /var/lib/cloud/scripts/per-boot/orchestrator

boot_time=$(date +%s)
mkdir -p "$HOME"
cd "$HOME" || power_off
if ! { install_with_retries && python -m orchestrator.clusters.aws.node "$ROLE"; } >node.log 2>&1
then
    tail -n 50 node.log
    call_s3 upload_file node.log "$BUCKET" "$LOGS_PREFIX/$ROLE-$(date +%s).log"
    # EC2 bills at least a minute, so replacing a failed node sooner would exceed the budget.
    while [ "$(date +%s)" -lt "$((boot_time + 60))" ]; do sleep 1; done
fi
power_off
