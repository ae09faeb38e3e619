set -e
export PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
/bin/busybox mkdir -p /proc /sys /run /var/log /etc/dropbear /etc/kubernetes/manifests
/bin/busybox --install -s /bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mkdir /dev/pts /dev/shm
mount -t devpts devpts /dev/pts
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount --make-rshared /
ln -sfn /run /var/run
/sbin/modprobe -a virtio_pci virtio_net virtio_rng virtio_blk overlay br_netfilter veth nf_conntrack

hostname real-node
ip link set lo up
ip link set eth0 up
ip address add 10.0.2.15/24 dev eth0
ip route add default via 10.0.2.2
echo 1 >/proc/sys/net/ipv4/ip_forward

# The disk's files belong to whoever built it, and dropbear wants root's.
chown -R 0:0 /root
# One host thread emulates all CPUs in turn, so daemons keep to one CPU and let the others sleep.
GOGC=400 taskset 1 containerd >/var/log/containerd.log 2>&1 &
taskset 1 socat TCP-LISTEN:8132,fork,reuseaddr UNIX:/var/lib/kubelet/device-plugins/kubelet.sock 2>/dev/null &
taskset 1 dropbear -R -s
echo "the guest is up"
