# distrobuilder build-lxc deploy/lxc/master.yaml OUT_DIR    (from the root of the checkout)
image:
  name: zo-fed-master
  description: The zo-fed master, as a service
  distribution: debian
  release: bookworm

source:
  downloader: debootstrap

targets:
  lxc:
    config:
      - type: all
        content: |-
          lxc.include = LXC_TEMPLATE_CONFIG/common.conf
          lxc.arch = {{ image.architecture_personality }}

packages:
  manager: apt
  update: true
  cleanup: true
  sets:
    - action: install
      types: [container] # without which pack-lxc, unlike build-lxc, skips the set
      flags: [--no-install-recommends]
      packages: [ca-certificates, gcc, python3-dev, python3-venv, systemd, systemd-sysv]

files:
  - {generator: hostname, path: /etc/hostname}
  - {generator: hosts, path: /etc/hosts}
  - {generator: dump, path: /etc/machine-id}
  - {generator: copy, source: zo_fed, path: /source/zo_fed}
  - {generator: copy, source: LICENSE, path: /source/LICENSE}
  - {generator: copy, source: README.md, path: /source/README.md}
  - {generator: copy, source: pyproject.toml, path: /source/pyproject.toml}
  - {generator: copy, source: setup.cfg, path: /source/setup.cfg}
  - {generator: copy, source: deploy/docker/master.txt, path: /source/master.txt}
  - generator: copy
    source: deploy/lxc/zo-fed-master.service
    path: /etc/systemd/system/zo-fed-master.service
  - generator: dump
    path: /etc/systemd/network/eth0.network
    content: |-
      [Match]
      Name=eth0

      [Network]
      DHCP=yes

actions:
  - trigger: post-files
    action: |-
      #!/bin/sh
      set -eu
      python3 -m venv /opt/zo-fed
      /opt/zo-fed/bin/pip install --no-cache-dir --requirement /source/master.txt
      /opt/zo-fed/bin/pip install --no-cache-dir --no-deps /source
      rm -r /source
      ln -s /opt/zo-fed/bin/zo-fed /usr/local/bin/
      useradd --uid 10001 --user-group --home-dir /var/lib/zo-fed --create-home --skel /dev/null zo-fed
      systemctl enable zo-fed-master systemd-networkd

mappings:
  architecture_map: debian
