<?xml version="1.0" encoding="UTF-8"?>
<testsuite xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" xsi:noNamespaceSchemaLocation="https://maven.apache.org/surefire/maven-surefire-plugin/xsd/surefire-test-report.xsd" name="OpsTest" time="0.016" tests="12" errors="3" skipped="2" failures="5">
  <testcase name="failsThenSkips" classname="OpsTest" time="0">
    <failure message="first try" type="java.lang.AssertionError">java.lang.AssertionError: first try
	at OpsTest.failsThenSkips(OpsTest.java:8)
</failure>