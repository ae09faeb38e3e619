<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" os_index="0" cpuset="0x0000ffff" complete_cpuset="0x0000ffff" allowed_cpuset="0x0000ffff" nodeset="0xf0000000,,,,,,,0x00000101" complete_nodeset="0xf0000000,,,,,,,0x00000101" allowed_nodeset="0xf0000000,,,,,,,0x00000101" gp_index="1">
    <object type="Package" os_index="0" cpuset="0x000000ff" complete_cpuset="0x000000ff" nodeset="0x30000000,,,,,,,0x00000001" complete_nodeset="0x30000000,,,,,,,0x00000001" gp_index="3">
      <object type="NUMANode" os_index="0" cpuset="0x000000ff" complete_cpuset="0x000000ff" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="24" local_memory="68719476736">
        <page_type size="4096" count="16777216"/>
        <info name="MemoryTier" value="0"/>
      </object>
      <object type="NUMANode" os_index="252" cpuset="0x000000ff" complete_cpuset="0x000000ff" nodeset="0x10000000,,,,,,,0x0" complete_nodeset="0x10000000,,,,,,,0x0" gp_index="26" subtype="GPUMemory" local_memory="17179869184">
        <page_type size="4096" count="4194304"/>
        <info name="PCIBusID" value="0004:04:00.0"/>
        <info name="MemoryTier" value="1"/>
      </object>
      <object type="NUMANode" os_index="253" cpuset="0x000000ff" complete_cpuset="0x000000ff" nodeset="0x20000000,,,,,,,0x0" complete_nodeset="0x20000000,,,,,,,0x0" gp_index="27" subtype="GPUMemory" local_memory="17179869184">
        <page_type size="4096" count="4194304"/>
        <info name="PCIBusID" value="0004:05:00.0"/>
        <info name="MemoryTier" value="1"/>
      </object>
      <object type="Core" os_index="0" cpuset="0x0000000f" complete_cpuset="0x0000000f" nodeset="0x30000000,,,,,,,0x00000001" complete_nodeset="0x30000000,,,,,,,0x00000001" gp_index="2">
        <object type="PU" os_index="0" cpuset="0x00000001" complete_cpuset="0x00000001" nodeset="0x30000000,,,,,,,0x00000001" complete_nodeset="0x30000000,,,,,,,0x00000001" gp_index="4"/>
        <object type="PU" os_index="1" cpuset="0x00000002" complete_cpuset="0x00000002" nodeset="0x30000000,,,,,,,0x00000001" complete_nodeset="0x30000000,,,,,,,0x00000001" gp_index="5"/>
        <object type="PU" os_index="2" cpuset="0x00000004" complete_cpuset="0x00000004" nodeset="0x30000000,,,,,,,0x00000001" complete_nodeset="0x30000000,,,,,,,0x00000001" gp_index="6"/>
        <object type="PU" os_index="3" cpuset="0x00000008" complete_cpuset="0x00000008" nodeset="0x30000000,,,,,,,0x00000001" complete_nodeset="0x30000000,,,,,,,0x00000001" gp_index="7"/>
      </object>
      <object type="Core" os_index="4" cpuset="0x000000f0" complete_cpuset="0x000000f0" nodeset="0x30000000,,,,,,,0x00000001" complete_nodeset="0x30000000,,,,,,,0x00000001" gp_index="8">
        <object type="PU" os_index="4" cpuset="0x00000010" complete_cpuset="0x00000010" nodeset="0x30000000,,,,,,,0x00000001" complete_nodeset="0x30000000,,,,,,,0x00000001" gp_index="9"/>
        <object type="PU" os_index="5" cpuset="0x00000020" complete_cpuset="0x00000020" nodeset="0x30000000,,,,,,,0x00000001" complete_nodeset="0x30000000,,,,,,,0x00000001" gp_index="10"/>
        <object type="PU" os_index="6" cpuset="0x00000040" complete_cpuset="0x00000040" nodeset="0x30000000,,,,,,,0x00000001" complete_nodeset="0x30000000,,,,,,,0x00000001" gp_index="11"/>
        <object type="PU" os_index="7" cpuset="0x00000080" complete_cpuset="0x00000080" nodeset="0x30000000,,,,,,,0x00000001" complete_nodeset="0x30000000,,,,,,,0x00000001" gp_index="12"/>
      </object>
      <object type="Bridge" gp_index="35" bridge_type="0-1" depth="0" bridge_pci="0004:[04-04]">
        <object type="PCIDev" gp_index="31" pci_busid="0004:04:00.0" pci_type="0302 [10de:1db1] [0000:0000] ff" pci_link_speed="0.000000"/>
      </object>
      <object type="Bridge" gp_index="36" bridge_type="0-1" depth="0" bridge_pci="0004:[05-05]">
        <object type="PCIDev" gp_index="34" pci_busid="0004:05:00.0" pci_type="0302 [10de:1db1] [0000:0000] ff" pci_link_speed="0.000000"/>
      </object>
    </object>
    <object type="Package" os_index="8" cpuset="0x0000ff00" complete_cpuset="0x0000ff00" nodeset="0xc0000000,,,,,,,0x00000100" complete_nodeset="0xc0000000,,,,,,,0x00000100" gp_index="14">
      <object type="NUMANode" os_index="8" cpuset="0x0000ff00" complete_cpuset="0x0000ff00" nodeset="0x00000100" complete_nodeset="0x00000100" gp_index="25" local_memory="68719476736">
        <page_type size="4096" count="16777216"/>
        <info name="MemoryTier" value="0"/>
      </object>
      <object type="NUMANode" os_index="254" cpuset="0x0000ff00" complete_cpuset="0x0000ff00" nodeset="0x40000000,,,,,,,0x0" complete_nodeset="0x40000000,,,,,,,0x0" gp_index="28" subtype="GPUMemory" local_memory="17179869184">
        <page_type size="4096" count="4194304"/>
        <info name="PCIBusID" value="0035:03:00.0"/>
        <info name="MemoryTier" value="1"/>
      </object>
      <object type="NUMANode" os_index="255" cpuset="0x0000ff00" complete_cpuset="0x0000ff00" nodeset="0x80000000,,,,,,,0x0" complete_nodeset="0x80000000,,,,,,,0x0" gp_index="29" subtype="GPUMemory" local_memory="17179869184">
        <page_type size="4096" count="4194304"/>
        <info name="PCIBusID" value="0035:04:00.0"/>
        <info name="MemoryTier" value="1"/>
      </object>
      <object type="Core" os_index="8" cpuset="0x00000f00" complete_cpuset="0x00000f00" nodeset="0xc0000000,,,,,,,0x00000100" complete_nodeset="0xc0000000,,,,,,,0x00000100" gp_index="13">
        <object type="PU" os_index="8" cpuset="0x00000100" complete_cpuset="0x00000100" nodeset="0xc0000000,,,,,,,0x00000100" complete_nodeset="0xc0000000,,,,,,,0x00000100" gp_index="15"/>
        <object type="PU" os_index="9" cpuset="0x00000200" complete_cpuset="0x00000200" nodeset="0xc0000000,,,,,,,0x00000100" complete_nodeset="0xc0000000,,,,,,,0x00000100" gp_index="16"/>
        <object type="PU" os_index="10" cpuset="0x00000400" complete_cpuset="0x00000400" nodeset="0xc0000000,,,,,,,0x00000100" complete_nodeset="0xc0000000,,,,,,,0x00000100" gp_index="17"/>
        <object type="PU" os_index="11" cpuset="0x00000800" complete_cpuset="0x00000800" nodeset="0xc0000000,,,,,,,0x00000100" complete_nodeset="0xc0000000,,,,,,,0x00000100" gp_index="18"/>
      </object>
      <object type="Core" os_index="12" cpuset="0x0000f000" complete_cpuset="0x0000f000" nodeset="0xc0000000,,,,,,,0x00000100" complete_nodeset="0xc0000000,,,,,,,0x00000100" gp_index="19">
        <object type="PU" os_index="12" cpuset="0x00001000" complete_cpuset="0x00001000" nodeset="0xc0000000,,,,,,,0x00000100" complete_nodeset="0xc0000000,,,,,,,0x00000100" gp_index="20"/>
        <object type="PU" os_index="13" cpuset="0x00002000" complete_cpuset="0x00002000" nodeset="0xc0000000,,,,,,,0x00000100" complete_nodeset="0xc0000000,,,,,,,0x00000100" gp_index="21"/>
        <object type="PU" os_index="14" cpuset="0x00004000" complete_cpuset="0x00004000" nodeset="0xc0000000,,,,,,,0x00000100" complete_nodeset="0xc0000000,,,,,,,0x00000100" gp_index="22"/>
        <object type="PU" os_index="15" cpuset="0x00008000" complete_cpuset="0x00008000" nodeset="0xc0000000,,,,,,,0x00000100" complete_nodeset="0xc0000000,,,,,,,0x00000100" gp_index="23"/>
      </object>
      <object type="Bridge" gp_index="37" bridge_type="0-1" depth="0" bridge_pci="0035:[03-03]">
        <object type="PCIDev" gp_index="33" pci_busid="0035:03:00.0" pci_type="0302 [10de:1db1] [0000:0000] ff" pci_link_speed="0.000000"/>
      </object>
      <object type="Bridge" gp_index="38" bridge_type="0-1" depth="0" bridge_pci="0035:[04-04]">
        <object type="PCIDev" gp_index="32" pci_busid="0035:04:00.0" pci_type="0302 [10de:1db1] [0000:0000] ff" pci_link_speed="0.000000"/>
      </object>
    </object>
  </object>
  <distances2 type="NUMANode" nbobjs="6" kind="5" name="NUMALatency" indexing="os">
    <indexes length="20">0 8 252 253 254 255 </indexes>
    <u64values length="30">10 40 80 80 80 80 40 10 80 80 </u64values>
    <u64values length="30">80 80 80 80 10 80 80 80 80 80 </u64values>
    <u64values length="30">80 10 80 80 80 80 80 80 10 80 </u64values>
    <u64values length="18">80 80 80 80 80 10 </u64values>
  </distances2>
</topology>
