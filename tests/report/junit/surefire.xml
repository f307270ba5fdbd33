<?xml version="1.0" encoding="UTF-8"?>
<testsuite xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" xsi:noNamespaceSchemaLocation="https://maven.apache.org/surefire/maven-surefire-plugin/xsd/surefire-test-report.xsd" name="OpsTest" time="0.001" tests="10" errors="3" skipped="1" failures="4">
  <testcase name="passes" classname="OpsTest" time="0"/>
  <testcase name="raises" classname="OpsTest" time="0">
    <error message="no chip" type="java.lang.IllegalStateException">java.lang.IllegalStateException: no chip
	at OpsTest.raises(OpsTest.java:7)
</error>
    <rerunError message="no chip" type="java.lang.IllegalStateException">
      <stackTrace>java.lang.IllegalStateException: no chip
	at OpsTest.raises(OpsTest.java:7)
</stackTrace>
    </rerunError>
    <rerunError message="no chip" type="java.lang.IllegalStateException">
      <stackTrace>java.lang.IllegalStateException: no chip
	at OpsTest.raises(OpsTest.java:7)
</stackTrace>
    </rerunError>
  </testcase>
  <testcase name="fails" classname="OpsTest" time="0">
    <failure message="expected:&lt;1&gt; but was:&lt;2&gt;" type="java.lang.AssertionError"><![CDATA[java.lang.AssertionError: expected:<1> but was:<2>
	at OpsTest.fails(OpsTest.java:6)
]]></failure>
    <rerunFailure message="expected:&lt;1&gt; but was:&lt;2&gt;" type="java.lang.AssertionError">
      <stackTrace><![CDATA[java.lang.AssertionError: expected:<1> but was:<2>
	at OpsTest.fails(OpsTest.java:6)
]]></stackTrace>
    </rerunFailure>
    <rerunFailure message="expected:&lt;1&gt; but was:&lt;2&gt;" type="java.lang.AssertionError">
      <stackTrace><![CDATA[java.lang.AssertionError: expected:<1> but was:<2>
	at OpsTest.fails(OpsTest.java:6)
]]></stackTrace>
    </rerunFailure>
  </testcase>
  <testcase name="flaky" classname="OpsTest" time="0">
    <flakyFailure message="first try" type="java.lang.AssertionError">
      <stackTrace>java.lang.AssertionError: first try
	at OpsTest.flaky(OpsTest.java:5)
</stackTrace>
    </flakyFailure>
  </testcase>
  <testcase name="ignored" classname="OpsTest" time="0">
    <skipped message="later"/>
  </testcase>
</testsuite>